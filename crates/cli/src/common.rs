//! Arguments that several subcommands share.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bloomery_checkpoint::internal::{Tiling, file, hub, one_line};
use bloomery_checkpoint::{FloatType, Model};
use bloomery_runtime::internal::{Decisions, Image, OptionsExt};
use bloomery_runtime::{Device, Options};
use bloomery_verify::internal::{Python, Replay, Side, endpoint};
use image::{DynamicImage, ImageDecoder, ImageReader, Limits};

use crate::console::Console;

/// Above the 108 million of a phone's camera, and 384 MiB once decoded.
const MAX_PIXELS: u64 = 1 << 27;
/// JPEG's own limit. Resizing takes memory for each column and each row, however thin the picture.
const MAX_SIDE: u32 = 65_535;

#[derive(clap::Args)]
#[command(next_help_heading = "Running")]
pub struct Common {
    /// Where to run the model: cpu, cuda, or reference (slow, plain f32)
    #[arg(long, default_value = "cpu")]
    device: Device,

    /// Threads to use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,

    #[arg(long = "set", value_name = "KEY=VALUE", help = format!("Change a fusion or activation setting of bloomery's runtime. May be repeated:\n{}", Decisions::HELP))]
    settings: Vec<String>,

    /// The branch, tag or commit to download for a hub id. To set it for one id only, write
    /// owner/name@REV [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,

    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl Common {
    /// Applies `--revision` to each hub id among `names`.
    pub fn pin_revision(&self, names: Vec<&mut PathBuf>) -> Result<()> {
        let Some(revision) = &self.revision else { return Ok(()) };
        let pin =
            |name: &mut PathBuf| hub::at_revision(name, revision).map(|pinned| *name = pinned);
        ensure!(
            names.into_iter().filter_map(pin).count() > 0,
            "`--revision` is for a hub id, but every argument is a local path or already has an @REV\n\nhint: leave it out"
        );
        Ok(())
    }

    pub fn start_threads(&self) -> Result<()> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads.map_or(0, usize::from));
        // The subcommand itself runs on a thread of the pool, so each gets a main thread's stack
        // size.
        pool.stack_size(8 << 20).build_global().context("cannot start threads")
    }

    pub fn options(&self, dtype: Option<FloatType>) -> Result<Options> {
        self.options_from(|options| options.dtype = dtype)
    }

    /// Opens the model `name`, and chooses the options with which `run` and `bench` execute it.
    pub fn open_to_run(
        &self,
        name: &Path,
        dtype: Option<FloatType>,
        console: &Console,
    ) -> Result<(Model, Options)> {
        // A mistyped setting should not wait for a download.
        let stated = self.options(dtype)?;
        let model = Model::fetch(name, console)?;
        console.opened(&model);
        let options = self.options_from(|options| {
            options.dtype = Some(stated.dtype_for(&model));
            options.favour_speed(&model);
        })?;
        Ok((model, options))
    }

    /// The options, with a subcommand's `defaults` applied before the user's `--set` values.
    pub fn options_from(&self, defaults: impl FnOnce(&mut Options)) -> Result<Options> {
        let mut options = Options::new(self.device);
        defaults(&mut options);
        self.settings.iter().try_for_each(|setting| options.set(setting))?;
        Ok(options)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Models that are not built in")]
pub struct PythonArgs {
    /// The Python that runs such a model. It needs torch and transformers [default: python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,

    /// Run the Python code that comes with a checkpoint
    #[arg(long)]
    trust_remote_code: bool,

    /// For `bloomery.diff`: the Python that started bloomery answers on standard input
    #[arg(long, hide = true)]
    parent_python: bool,
}

impl PythonArgs {
    pub fn python(&self) -> Python {
        let is_parent = self.parent_python && self.python.is_none();
        Python {
            program: self.python.clone(),
            trust_remote_code: self.trust_remote_code,
            is_parent,
        }
    }
}

#[derive(clap::Args)]
pub struct ReplayArgs {
    #[command(flatten)]
    pub python: PythonArgs,

    /// What runs the model: native (bloomery) or torch (its own PyTorch code) [default: native where
    /// the family is built in]
    #[arg(long, value_name = "REPLAYER", help_heading = "Models that are not built in")]
    replay: Option<Replay>,
}

impl ReplayArgs {
    pub fn replay(&self) -> Replay {
        self.replay.unwrap_or_default()
    }
}

#[derive(clap::Args)]
pub struct Input {
    /// The text to run
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Apply the model's chat template, with the prompt as the user's message
    #[arg(long, requires = "prompt", conflicts_with = "ids")]
    chat: bool,

    /// The token ids to run, such as 1,2,3
    #[arg(long, value_delimiter = ',', conflicts_with = "prompt", value_parser = |id: &str| id.trim().parse::<u32>())]
    ids: Vec<u32>,

    /// A PNG, JPEG or WebP image for an InternVL model. It replaces <image> in the prompt, or else
    /// comes before the prompt
    #[arg(long, value_name = "FILE")]
    pub image: Option<PathBuf>,
}

/// The input of a model.
pub struct Prompt {
    pub ids: Vec<u32>,
    pub image: Option<Image>,
}

impl Input {
    /// The input that the arguments give, if any, as a server is to be sent it.
    pub fn for_server(&self) -> Result<Option<endpoint::Prompt>> {
        ensure!(
            self.image.is_none(),
            "a server is sent no image\n\nhint: capture it instead, with `bloomery diff MODEL -- COMMAND`"
        );
        let text = self.prompt.clone().map(endpoint::Prompt::Text);
        let text = text.map(|text| if self.chat { text.as_chat() } else { text });
        Ok(text.or((!self.ids.is_empty()).then(|| endpoint::Prompt::Ids(self.ids.clone()))))
    }

    /// The input that the arguments give, if any. It is prepared by the first of `models` that has
    /// a tokenizer (for text) or a vision tower (for an image).
    pub fn prompt(&self, models: &[Side]) -> Result<Option<Prompt>> {
        let (mut text, mut image) = (self.prompt.clone(), None);
        if let Some(path) = &self.image {
            let vision = models.iter().find_map(|model| model.model()?.settings.vision.as_ref());
            let vision = vision.context(
                "`--image` needs an InternVL model\n\nhint: for another, record a trace with `bloomery.trace` in Python",
            )?;
            ensure!(
                text.is_some() || !self.ids.is_empty(),
                "`--image` needs `--prompt` or `--ids` too"
            );
            let tiles = image.insert(read_image(path, &vision.tiling)?).tiles;
            text = text.map(|text| vision.prompt(&text, tiles));
        }
        let Some(text) = text else {
            return Ok(Some(Prompt { ids: self.ids.clone(), image })
                .filter(|prompt| !prompt.ids.is_empty()));
        };
        let tokenizer = models.iter().find_map(|model| model.tokenizer().transpose());
        let missing = || {
            anyhow!(
                "`--prompt` needs a model with a tokenizer\n\nhint: pass token ids with `--ids`"
            )
        };
        let tokenizer = tokenizer.ok_or_else(missing)??;
        let ids =
            if self.chat { tokenizer.encode_chat(&text)? } else { tokenizer.encode(&text)? };
        Ok(Some(Prompt { ids, image }))
    }
}

fn read_image(path: &Path, tiling: &Tiling) -> Result<Image> {
    let reader = ImageReader::new(BufReader::new(file::open(path)?));
    let decode = || {
        let decoder = reader.with_guessed_format()?.into_decoder()?;
        let (width, height) = decoder.dimensions();
        ensure!(
            width.max(height) <= MAX_SIDE && u64::from(width) * u64::from(height) <= MAX_PIXELS,
            "it has {width} × {height} pixels, and the limit is {MAX_PIXELS}, with {MAX_SIDE} on a side\n\nhint: scale it down"
        );
        Limits::default().reserve(decoder.total_bytes())?;
        Ok(DynamicImage::from_decoder(decoder)?.into_rgb8())
    };
    let rgb = decode()
        .with_context(|| format!("cannot read the picture {}", one_line(path.display())))?;
    Ok(Image::from_rgb(&rgb, rgb.width() as usize, rgb.height() as usize, tiling))
}
