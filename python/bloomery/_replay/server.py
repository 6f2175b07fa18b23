"""Answers bloomery's requests. Each is a method of `Server`."""

from __future__ import annotations

import os
import socket
import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from . import description, inputs, loading, samples
from .lazy import Cache
from .noise import Numerics
from .proposals import Proposer
from .recording import Bound, Recording, bind
from .replay import Replay, Survey
from .scores import Scorer
from .stages import RESULT, Stage
from .ties import TieRules
from .wire import Channel, Closed, Message, Refusal

Reply = tuple[Any, Sequence[Tensor]]


class Server:
    """bloomery gives each model, recording, binding and replay an `id`."""

    def __init__(self, channel: Channel, live: Module | None) -> None:
        self.channel, self.live, self.cache = channel, live, Cache()
        self.models: dict[int, loading.Model] = {}
        self.recordings: dict[int, Recording] = {}
        self.bindings: dict[int, tuple[Survey, Bound]] = {}
        self.replays: dict[int, Replay] = {}
        self.scorers: dict[int, Scorer] = {}

    def forget(self, _request: Message) -> Reply:
        for held in (self.models, self.recordings, self.bindings, self.replays, self.cache.values):
            held.clear()
        self.cache, self.scorers = Cache(), {}
        return None, []

    def load(self, request: Message) -> Reply:
        if self.live is not None and request["folder"] is None:
            model = loading.adopt(self.live, loading.device_named(request["device"]), self.cache)
        else:
            model = loading.load(request, self.channel, self.cache)
        self.models[request["id"]] = model
        return description.of_model(model), []

    def outline(self, request: Message) -> Reply:
        return description.of_modules(self.models[request["model"]]), []

    def open(self, request: Message) -> Reply:
        """Takes one of bloomery's traces as a recording."""

        def read(name: str) -> Tensor:
            name = name if name in request["tensors"] else request["result"]
            return self.channel.ask(what="recorded", owner=request["id"], name=name, rows=None)

        accepted = inputs.parameters_of(self.models[request["model"]].module)
        names = [
            name for name in request["tensors"] if name in accepted or name in request["inputs"]
        ]
        given = request["inputs"] | {name: read(name) for name in names}
        given |= {inputs.IDS: torch.tensor(request["ids"])} if request["ids"] else {}
        tensors = {name: about for name, about in request["tensors"].items() if name not in given}
        if request["result"] in tensors:
            tensors.setdefault(RESULT, tensors[request["result"]])
        recording = Recording(read, tensors, given, request["prefill"], request["is_dump"])
        self.recordings[request["id"]] = recording
        return names, []

    def record(self, request: Message) -> Reply:
        """Runs a model, on the inputs of another recording or on seeded ones."""
        model = self.models[request["model"]]
        if request["like"] is None:
            recording = Recording(
                lambda _: torch.empty(0), {}, inputs.seeded(model, request["ids"])
            )
        else:
            recording = self.recordings[request["like"]]
        survey = Survey.of(model, recording, self.channel.tick)
        keys = {stage.name: key for key, stage in survey.outline.stages.items()}
        self.recordings[request["id"]] = Recording(
            lambda name: survey.values[keys[name]],
            {name: {"stage": name} for name in keys},
            recording.inputs,
            recording.prefill,
        )
        return None, []

    def survey(self, request: Message) -> Reply:
        model, recording = self.models[request["model"]], self.recordings[request["recording"]]
        return samples.sample(model, recording, request["tokens"], self.channel.tick)

    def bind(self, request: Message) -> Reply:
        model, recording = self.models[request["model"]], self.recordings[request["recording"]]
        survey = Survey.of(model, recording, self.channel.tick)
        bound = bind(recording, model, survey.outline, survey.values)
        self.bindings[request["id"]] = survey, bound
        return description.of_binding(survey, bound), []

    def replay(self, request: Message) -> Reply:
        """Replays a binding, with all its stages or `only` those of these names."""
        survey, bound = self.bindings[request["binding"]]
        if request["only"] is not None:
            names = {key: survey.outline.stages[key].name for key in bound.bindings}
            kept = {key: b for key, b in bound.bindings.items() if names[key] in request["only"]}
            bound = replace(bound, bindings=kept)
        numerics = request["numerics"] | {
            "same_weights": frozenset(request["numerics"]["same_weights"])
        }
        replay = Replay(
            survey, bound, Numerics(**numerics), TieRules(**request["ties"]), self.channel.tick
        )
        self.replays[request["id"]] = replay
        return description.of_replay(replay), []

    def place(self, request: Message) -> tuple[Replay, Stage]:
        replay = self.replays[request["replay"]]
        return replay, list(replay.outline.stages.values())[request["stage"]]

    def recorded(self, request: Message) -> Reply:
        replay, stage = self.place(request)
        return None, [replay.bound.values[stage.key]]

    def own(self, request: Message) -> Reply:
        """The stage in the model's own run."""
        replay, stage = self.place(request)
        return None, [
            replay.bound.bindings[stage.key].cut(stage.rows(replay.survey.values[stage.key]))
        ]

    def expected(self, request: Message) -> Reply:
        replay, stage = self.place(request)
        outcome = replay.outcome(stage, request["edits"])
        choices = {key for member in replay.closure(stage) for key in member.flow.keys("choice")}
        about = {
            "near_tied": outcome.doubtful.get(stage.key, []),
            "rerouted": any(swap.choice in choices for swap in outcome.swaps),
        }
        variance = [replay.predicted[stage.key]] if stage.key in replay.predicted else []
        return about, [outcome.exact.rows[stage.key], *variance]

    def perturbed(self, request: Message) -> Reply:
        replay, stage = self.place(request)
        outcome = replay.outcome(stage, request["edits"])
        rows, exact = (
            outcome.perturbed(request["seed"]).rows[stage.key],
            outcome.exact.rows[stage.key],
        )
        return None, [rows.where(rows.isfinite(), exact)]

    def output(self, request: Message) -> Reply:
        """The stage under some edits, unless the model's code refuses them."""
        replay, stage = self.place(request)
        try:
            return None, [replay.output(stage, request["edits"])]
        except Exception:
            return None, []

    def propose(self, request: Message) -> Reply:
        proposer = Proposer(
            *self.place(request), request["edits"], request["undoing"], request["unrelated_cosine"]
        )
        return list(proposer.thorough() if request["thorough"] else proposer.quick()), []

    def scorer(self, request: Message) -> Scorer:
        key = request["model"]
        return self.scorers.setdefault(key, Scorer(self.models[key], self.channel.tick))

    def editable(self, request: Message) -> Reply:
        return self.scorer(request).editable(), []

    def score(self, request: Message) -> Reply:
        return None, self.scorer(request).score(request)


def serve(
    connection: socket.socket, live: Module | None = None, is_own_process: bool = True
) -> None:
    """Serves until bloomery closes the connection. `live` is the model that has no folder."""
    channel = Channel(connection)
    server, started = Server(channel, live), time.process_time()
    with suppress(Closed), warnings.catch_warnings(), channel.reader:
        warnings.simplefilter("ignore")
        while True:
            request = channel.receive()
            try:
                if is_own_process and request["do"] == "load":
                    torch.set_num_threads(request["threads"])
                reply, matrices = getattr(server, request["do"])(request)
                seconds, started = time.process_time() - started, time.process_time()
                channel.send({"reply": reply, "seconds": seconds}, matrices)
            except Refusal as refusal:
                channel.send({"problem": refusal.problem, "hint": refusal.hint})
            except Exception as error:
                channel.send(failure(error))
    server.cache.values.clear()


def failure(error: Exception) -> Message:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return {"missing": error.name.partition(".")[0]}
    if os.environ.get("RUST_BACKTRACE", "0") != "0":
        traceback.print_exception(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        frame
        for frame in frames
        if "_replay" not in frame.filename and "/torch/" not in frame.filename
    ]
    frame = (own or frames)[-1]
    said = " ".join(f"{type(error).__name__}: {error}".split())
    return {
        "problem": f"PyTorch failed in `{frame.name}` ({frame.filename}:{frame.lineno}): {said}",
        "hint": "check that transformers itself runs this model on these inputs",
    }
