"""Finds the DiffusionDeployments in a user's files, and judges each as `kubectl apply` would."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusion_api import documents, names
from diffusion_api.documents import Document, Unreadable
from diffusion_api.fields import LABEL, QUALIFIED, SUBDOMAIN, as_stored
from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Spec
from diffusion_api.validation import Problem, Verdict, judge_resource, suggest

SUFFIXES = (".yaml", ".yml", ".json")
_TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA_FIELDS = (
    *("name", "generateName", "namespace", "labels", "annotations", "ownerReferences", "finalizers"),
    *("uid", "resourceVersion", "generation", "managedFields", "selfLink"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)
_KEY = f"((?=[^/]{{1,253}}/){SUBDOMAIN}/)?(?=[^/]{{1,63}}$){QUALIFIED}"
_MOST_ANNOTATION_BYTES = 256 * 1024


@dataclass(frozen=True)
class Manifest:
    """One object of a file, or a file that cannot be read. Objects of other kinds have no verdict."""

    file: str
    document: Document
    name: str
    verdict: Verdict[Spec] | None

    def locate(self, problem: Problem) -> str:
        return f"{self.file}:{self.document.line_of(problem.path)}"


def load(sources: Iterable[str]) -> Iterator[Manifest]:
    """Every object in these files, in the YAML and JSON files below these folders, and on `-`."""
    for source in sources:
        files = [source]
        if source != "-" and Path(source).is_dir():
            found = (path for path in Path(source).rglob("*") if path.suffix in SUFFIXES and path.is_file())
            files = sorted(str(path) for path in found if "/." not in f"/{path.relative_to(source)}")
        for file in files:
            label = "<stdin>" if file == "-" else file
            try:
                yield from parse(label, read_source(file))
            except Unreadable as error:
                yield _unreadable(label, error.line, str(error))


def load_one(source: str, name: str | None) -> tuple[str, Spec]:
    """The name and spec of the one valid resource that a user means. Warnings are logged."""
    found = [(m, m.verdict) for m in load([source]) if m.verdict and name in (None, m.name or name)]
    if len(found) != 1:
        counted = f"{len(found)} {names.KIND}s{f' named {name}' if name else ''}"
        raise Failure(Reason.INVALID_MANIFEST, f"{source} has {counted}. Pick one with --name.")
    manifest, verdict = found[0]
    for warning in verdict.warnings:
        logging.warning("%s: %s", manifest.locate(warning), warning.message)
    try:
        return manifest.name, verdict.require()
    except Failure as failure:
        raise Failure(failure.reason, f"{manifest.locate(verdict.problems[0])}: {failure.message}") from None


def read_source(file: str) -> list[Document]:
    try:
        if file == "-":
            return documents.read(sys.stdin.buffer.read(documents.MOST_BYTES + 1))
        with Path(file).open("rb") as stream:
            return documents.read(stream.read(documents.MOST_BYTES + 1))
    except OSError as error:
        raise Unreadable(1, f"the file cannot be opened: {error.strerror}. Check the path.") from None


def parse(file: str, found: Iterable[Document]) -> Iterator[Manifest]:
    for document in found:
        value = document.value
        if not isinstance(value, dict) or not all(isinstance(value.get(k), str) for k in _TOP_FIELDS[:2]):
            yield _unreadable(
                file, document.line, "this is no Kubernetes object. Give it apiVersion and kind."
            )
        elif value["kind"].endswith("List") and isinstance(value.get("items", ""), list | None):
            items = value["items"] or []
            lines = [min(getattr(item, "lines", {}).values(), default=document.line) for item in items]
            yield from parse(file, map(Document, items, lines))
        elif value["kind"] == names.KIND or value["apiVersion"].partition("/")[0] == names.GROUP:
            yield _judge(file, document)
        else:
            yield Manifest(file, document, "", None)


def _unreadable(file: str, line: int, text: str) -> Manifest:
    problem = Problem(Reason.INVALID_MANIFEST, f"{Reason.INVALID_MANIFEST}: {text}")
    return Manifest(file, Document(None, line), "", Verdict((problem,)))


def _judge(file: str, document: Document) -> Manifest:
    resource = as_stored(document.value)
    metadata = resource["metadata"] if isinstance(resource.get("metadata"), dict) else {}
    name = str(metadata.get("name", metadata.get("generateName", "")))
    # The API server cuts a generated name's prefix to 58 characters and adds five.
    stored_name = f"{name[:58]}xxxxx" if name and "name" not in metadata else name
    verdict = judge_resource(stored_name, resource.get("spec", {}))
    problems = (*_envelope_problems(resource), *_metadata_problems(metadata), *verdict.problems)
    return Manifest(file, document, name, Verdict(problems) if problems else verdict)


def _envelope_problems(resource: dict[str, Any]) -> Iterator[Problem]:
    for field, right in (("apiVersion", names.API_VERSION), ("kind", names.KIND)):
        if resource[field] != right:
            yield Problem.at((field,), f"must be {right}.")
    for field in resource:
        if field not in _TOP_FIELDS:
            moved = field in (known.alias for known in Spec.model_fields.values())
            advice = "Indent it under spec." if moved else suggest(field, _TOP_FIELDS)
            yield Problem.at((field,), f"is not a field. {advice}")


def _metadata_problems(metadata: dict[str, Any]) -> Iterator[Problem]:
    for field, value in metadata.items():
        path = ("metadata", field)
        if field not in _METADATA_FIELDS:
            yield Problem.at(path, f"is not a field. {suggest(field, _METADATA_FIELDS)}")
        elif field in ("name", "generateName", "namespace") and not isinstance(value, str):
            yield Problem.at(path, "must be text. Put it in quotes.")
        elif field == "namespace" and value and (len(value) > 63 or not re.fullmatch(LABEL, value)):
            yield Problem.at(path, "must be at most 63 lower-case letters, digits and '-'.")
        elif field in ("labels", "annotations"):
            yield from _tag_problems(field, value)


def _tag_problems(field: str, tags: object) -> Iterator[Problem]:
    if not isinstance(tags, dict):
        yield Problem.at(("metadata", field), "must be a mapping of keys to text.")
        return
    word = "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
    for key, value in tags.items():
        path = ("metadata", field, key)
        if not re.fullmatch(_KEY, key if field == "labels" else key.lower()):
            yield Problem.at(path, f"is no valid key. After an optional domain and '/', use {word}.")
        if not isinstance(value, str):
            yield Problem.at(path, "must be text. Put it in quotes.")
        elif field == "labels" and (len(value) > 63 or not re.fullmatch(f"({QUALIFIED})?", value)):
            yield Problem.at(path, f"must be {word}.")
    texts = (f"{key}{value}" for key, value in tags.items() if isinstance(value, str))
    if field == "annotations" and sum(len(text.encode()) for text in texts) > _MOST_ANNOTATION_BYTES:
        yield Problem.at(("metadata", field), "must total at most 256 KiB.")
