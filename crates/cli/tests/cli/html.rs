//! `diff --html`. Two of the tests open the page in headless Chromium.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{env, fs, thread};

use serde_json::Value;

use crate::support::{Scratch, bloomery, edit_tensors, fixture, run, trace_of};
use crate::text_io::with_template;

const DOWN: &str = "model.layers.1.mlp.down_proj";

/// The page and the JSON report of one diff. The page must show all that the report says.
#[track_caller]
pub fn page(reference: impl AsRef<OsStr>, engine: impl AsRef<OsStr>) -> (String, Value) {
    let out = Scratch::new();
    let run = bloomery!("diff", reference, engine, "--json", "--html", out);
    assert!(matches!(run.status, Some(0 | 1)), "{}", run.stderr);
    let (page, report) = (fs::read_to_string(Path::new(&out)).unwrap(), run.json());
    let text = text_of(&page);
    assert!(text.contains(&report["verdict"].as_str().unwrap().to_uppercase()));
    let all = |key: &str| report[key].as_array().unwrap().iter();
    let findings = all("findings").flat_map(|finding| {
        let cause = ["id", "detail", "fix"].map(|key| &finding["cause"][key]);
        ["stage", "evidence", "hint"].map(|key| &finding[key]).into_iter().chain(cause)
    });
    let others = all("stages")
        .map(|stage| &stage["name"])
        .chain(all("healthy").map(|difference| &difference["detail"]))
        .chain(all("settings").flat_map(|row| [&row["reference"], &row["engine"]]))
        .chain(all("notes").chain(all("unknown_tensors")).chain(all("map")));
    for said in findings.chain(others).filter_map(Value::as_str) {
        assert!(text.contains(&said.replace('`', "")), "`{said}` is not on the page");
    }
    assert_eq!(page.matches("<dt>by value</dt>").count(), all("map").count());
    for tag in page.split('<').filter_map(|piece| Some(piece.split_once('>')?.0)) {
        assert!(!tag.contains("NaN") || tag.starts_with("span title"), "{tag}");
    }
    (page, report)
}

/// What is left without the tags.
fn text_of(page: &str) -> String {
    let text: String = page.split('<').filter_map(|piece| Some(piece.split_once('>')?.1)).collect();
    [
        ("&lt;", "<"),
        ("&gt;", ">"),
        ("&quot;", "\""),
        ("&#x27;", "'"),
        ("&#x2f;", "/"),
        ("&amp;", "&"),
    ]
    .iter()
    .fold(text, |text, (entity, plain)| text.replace(entity, plain))
}

/// The cells of the layer × stage map whose shade starts with `shade`.
fn cells(page: &str, shade: &str) -> usize {
    page.matches(&format!("<rect class=\"{shade}")).count()
}

fn halved(model: Scratch) -> Scratch {
    model.with_weights(|t| t.get_mut(&format!("{DOWN}.weight")).unwrap().edit(|_, x| x / 2.0))
}

#[test]
fn a_divergence_is_on_the_chart_and_the_map() {
    let (page, report) = page(trace_of("llama"), halved(Scratch::copy_of("llama")));
    assert_eq!(report["findings"][0]["stage"], DOWN);
    assert_eq!(page.matches("class=\"bad2 mark\"").count(), 1);
    assert_eq!(cells(&page, "bad"), 1);
    assert!(page.contains("<svg class=\"heat\"") && page.contains("<path class=\"h9\""));
    let stages = report["stages"].as_array().unwrap().iter();
    let in_layers = stages.filter(|stage| stage["name"].as_str().unwrap().contains(".layers."));
    assert_eq!(cells(&page, "ok") + 1, in_layers.count());
}

#[test]
fn every_kind_of_report_has_a_page() {
    let (agreeing, _) = page(trace_of("llama"), fixture("awq-llama"));
    assert!(agreeing.contains("id=\"chart\"") && cells(&agreeing, "bad") == 0);
    page(
        fixture("llama"),
        with_template("<|im_end|>", "").with_config(|c| c["rms_norm_eps"] = 0.5.into()),
    );
    page(trace_of("llama"), trace_of("awq-llama"));

    let (vision, _) = page(fixture("internvl-chat"), fixture("internvl-chat"));
    assert_eq!(vision.matches("<svg class=\"grid\"").count(), 2);

    let other = Scratch::new();
    bloomery!("run", fixture("llama"), "--ids=1,2", "-n0", "--trace", other).exits(0);
    assert!(!page(trace_of("llama"), other).0.contains("<svg"));
}

#[test]
fn a_sparse_trace_with_nan_is_drawn() {
    let trace = Scratch::new();
    edit_tensors(&trace_of("llama"), Path::new(&trace), |tensors| {
        tensors.retain(|name, _| name.split('.').count() < 4);
        tensors
            .get_mut("model.layers.1")
            .unwrap()
            .edit(|at, x| if at == 70 { f32::NAN } else { x });
    });
    let (page, _) = page(fixture("llama"), trace);
    assert!(page.contains("class=\"cross\"") && page.contains("<path class=\"nan\""));
    assert_eq!((cells(&page, "ok"), cells(&page, "bad")), (1, 1));
}

#[test]
fn eighty_layers_stay_small_enough_to_attach() {
    let deep = || {
        Scratch::copy_of("llama").with_config(|c| c["num_hidden_layers"] = 80.into()).with_weights(
            |t| {
                for (name, tensor) in
                    t.clone().iter().filter(|(name, _)| name.contains("layers.1."))
                {
                    t.extend(
                        (2..80).map(|n| (name.replace(".1.", &format!(".{n}.")), tensor.clone())),
                    );
                }
            },
        )
    };
    let (page, _) = page(deep(), halved(deep()));
    assert!(cells(&page, "ok") > 80 * 16 && page.len() < 1 << 20, "{} bytes", page.len());
}

/// A server of one page, which notes the path of every request.
struct Site {
    url: String,
    page: Arc<Mutex<String>>,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Site {
    fn start() -> Self {
        let path = env::var_os("PATH").unwrap_or_default();
        let has_chromium = env::split_paths(&path).any(|folder| folder.join("chromium").is_file());
        assert!(has_chromium, "this test needs chromium on the PATH");
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let site = Self { url, page: Arc::default(), requests: Arc::default() };
        let (page, requests) = (site.page.clone(), site.requests.clone());
        thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else {
                    continue;
                };
                requests.lock().unwrap().push(path.to_owned());
                let page = page.lock().unwrap();
                let _ = write!(stream, "HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{page}");
            }
        });
        site
    }

    /// The document that Chromium makes of `page`, and the paths that it asked for.
    fn visit(&self, page: &str) -> (String, Vec<String>) {
        *self.page.lock().unwrap() = page.into();
        let profile = Scratch::new();
        let mut chromium = Command::new("chromium");
        // Chromium's sandbox cannot start as root.
        if rustix::process::geteuid().is_root() {
            chromium.arg("--no-sandbox");
        }
        chromium.args(["--headless", "--disable-gpu", "--no-proxy-server", "--no-first-run"]);
        chromium.args(["--disable-background-networking", "--dump-dom", &self.url]);
        chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        chromium.arg(format!("--user-data-dir={}", profile.path("profile").display()));
        let document = run(&mut chromium).exits(0).stdout;
        (document, std::mem::take(&mut self.requests.lock().unwrap()))
    }
}

#[test]
#[ignore = "needs chromium"]
fn in_chromium_hostile_names_stay_text_and_nothing_is_fetched() {
    let site = Site::start();
    let markup = "\"'></title></svg></style><img src=/fetched><script>document.write(1)</script>";
    let engine = halved(with_template("Be brief.", markup));
    let folder = engine.path("<img src=folder>");
    fs::rename(Path::new(&engine), &folder).unwrap();
    let trace = engine.path("<img src=trace>");
    edit_tensors(&trace_of("llama"), &trace, |t| drop(t.insert(markup.into(), t[DOWN].clone())));

    let pages = page(&trace, &folder).0 + &page(fixture("llama"), &folder).0;
    let (document, requests) = site.visit(&pages);
    assert!(!document.contains("<img") && !document.contains("<script"));
    let text = text_of(&document);
    assert!([markup, "<img src=folder>", "<img src=trace>"].iter().all(|name| text.contains(name)));
    assert_eq!(requests, ["/"]);
}

#[test]
#[ignore = "needs chromium"]
fn in_chromium_the_pages_policy_would_stop_markup_that_got_through() {
    let site = Site::start();
    let markup = "<img src=/fetched><script>document.write('it ' + 'ran')</script>";
    let harm = |page: &str| {
        let (document, requests) = site.visit(page);
        [document.contains("it ran"), requests.contains(&"/fetched".into())]
    };
    assert_eq!(harm(markup), [true; 2]);
    assert_eq!(harm(&(page(trace_of("llama"), fixture("llama")).0 + markup)), [false; 2]);
}
