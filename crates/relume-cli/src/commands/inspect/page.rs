//! An inspection as one screen of text.

use std::collections::BTreeMap;

use indicatif::{HumanBytes, HumanCount};
use relume::{AdapterReport, Blob, Camera, GraphReport, Optimizer, PolicyInterface, Report, TensorInfo};
use serde_json::Value;

use super::fold::fold;
use super::{Entry, Inspection};
use crate::terminal::printable;

const WIDTH: usize = 110;
const LABEL: usize = 12;
/// The most rows of tensors or findings without `--tensors`.
const MOST_ROWS: usize = 24;
/// The same for the inputs of a graph, and for its outputs.
const MOST_BLOBS: usize = 6;

pub fn lines(inspection: &Inspection, list_all: bool) -> Vec<String> {
    let Inspection { report, findings, tensor_list } = inspection;
    let parameters: Vec<_> = tensor_list.iter().map(|entry| &entry.info).filter(|info| !info.is_state).collect();
    let path = report.path.display().to_string();
    let without_path = |sentence: &String| sentence.strip_prefix(&format!("{path}: ")).unwrap_or(sentence).to_owned();

    let mut page = vec![printable(&path).into_owned(), String::new()];
    field(&mut page, "format", [with_detail(report.format, &report.variant)]);
    field(&mut page, "family", [with_detail(report.family.unwrap_or("unknown"), &report.member)]);
    if let Some(graph) = &report.graph {
        describe_graph(&mut page, graph, list_all);
    }
    if let Some(policy) = &report.policy {
        describe_policy(&mut page, policy);
        field(&mut page, "robot", report.robot_problem.iter().map(without_path));
    }
    field(&mut page, "adapter", report.adapter.iter().flat_map(adapter));
    field(&mut page, "size", [size(report, &parameters)]);
    field(&mut page, "config", config(report));
    field(&mut page, "assumed", report.assumptions.clone());
    field(&mut page, "step", step(report));
    field(&mut page, "optimizer", report.optimizer.as_ref().map(optimizer));
    field(&mut page, "sharding", sharding(&parameters));
    field(
        &mut page,
        "tokenizer",
        report.tokenizer.iter().cloned().chain(report.tokenizer_problem.iter().map(without_path)),
    );
    page.push(String::new());
    page.extend(if list_all { every_tensor(tensor_list) } else { folded_tensors(&parameters) });
    page.push(String::new());

    if let Some(findings) = findings {
        let read = tensor_list.iter().filter(|entry| entry.stats.is_some()).count();
        let clean =
            findings.is_empty().then(|| format!("no NaN, infinity or all-zero parameter in the {read} tensors read"));
        field(&mut page, "values", clean.into_iter().chain(at_most(findings.clone(), list_all)));
    }
    let verdict = match (report.runnable, &report.tokenizer_problem) {
        (true, _) if report.robot_problem.is_some() => "yes, on tensors (forward); a robot needs more, as said above",
        (true, None) => "yes",
        (true, Some(_)) if report.policy.is_some() => "yes",
        (true, Some(_)) => "yes, on ids (--tokens); text needs the tokenizer",
        (false, _) => "no",
    };
    field(&mut page, "runnable", [verdict.to_owned()]);
    field(&mut page, "problems", at_most(report.problems.iter().map(without_path).collect(), list_all));
    page
}

/// A label, and each of `values` wrapped beside it.
pub fn field(page: &mut Vec<String>, mut label: &str, values: impl IntoIterator<Item = String>) {
    let options =
        textwrap::Options::new(WIDTH - LABEL).break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    for value in values {
        for line in textwrap::wrap(&printable(&value), &options) {
            page.push(format!("{:LABEL$}{line}", std::mem::take(&mut label)));
        }
    }
}

fn describe_graph(page: &mut Vec<String>, graph: &GraphReport, list_all: bool) {
    let blobs = |all: &[Blob]| {
        let mut all = all.to_vec();
        all.sort_by_key(|blob| blob.name.starts_with("state_"));
        let shown = if list_all || all.len() <= MOST_BLOBS + 1 { &all[..] } else { &all[..MOST_BLOBS] };
        let blob =
            |Blob { name, shape, .. }: &Blob| shape.as_ref().map_or(name.clone(), |shape| format!("{name} {shape:?}"));
        let rest =
            (shown.len() < all.len()).then(|| format!("and {} more, which --tensors lists", all.len() - shown.len()));
        shown.iter().map(blob).chain(rest).collect::<Vec<_>>()
    };
    let way = if graph.interpreted { "interpreted, layer by layer" } else { "lifted: it is exactly this model" };
    let counts: Vec<_> = graph.layers.iter().map(|(kind, count)| format!("{kind}×{count}")).collect();
    let total: usize = graph.layers.iter().map(|(_, count)| count).sum();
    field(page, "graph", [way.to_owned()]);
    field(page, "inputs", blobs(&graph.inputs));
    field(page, "outputs", blobs(&graph.outputs));
    field(page, "layers", [format!("{total}: {}", counts.join(", "))]);
}

fn describe_policy(page: &mut Vec<String>, policy: &PolicyInterface) {
    let PolicyInterface { cameras, proprio, instruction_tokens, window, horizon, action_dim, datasets, .. } = policy;
    let cameras = cameras.iter().map(|Camera { name, width, height, is_depth, takes_goal, crop, key, .. }| {
        let crop = crop.map_or(if *is_depth { "depth" } else { "no crop" }.into(), |area| {
            format!("cropped to the middle {:.0}%", 100.0 * area)
        });
        format!(
            "camera {name}{}: {width}×{height}, {crop}{}",
            key.iter().filter(|&key| key != name).map(|key| format!(" ({key})")).collect::<String>(),
            if *takes_goal { ", and optionally a goal image" } else { "" }
        )
    });
    let parts = Vec::from_iter(policy.proprio_parts.iter().map(|part| format!("{} of {}", part.length, part.name)));
    let has_other_keys = policy.proprio_parts.iter().any(|part| !["proprio", "state"].contains(&&*part.name));
    let parts = if has_other_keys { format!(": {}", parts.join(", then ")) } else { String::new() };
    let others = [
        (*proprio > 0).then(|| format!("proprio: {proprio} numbers{parts}")),
        instruction_tokens.map(|tokens| format!("instruction: up to {tokens} tokens")),
        Some(format!("history: a window of {window}")),
    ];
    field(page, "inputs", cameras.chain(others.into_iter().flatten()));
    field(page, "outputs", [format!("{horizon} actions of {action_dim} numbers")]);
    field(page, "datasets", (!datasets.is_empty()).then(|| datasets.join(", ")));
}

fn at_most(mut lines: Vec<String>, list_all: bool) -> Vec<String> {
    if !list_all && lines.len() > MOST_ROWS + 1 {
        let rest = lines.split_off(MOST_ROWS).len();
        lines.push(format!("and {rest} more, which --tensors lists"));
    }
    lines
}

fn with_detail(name: &str, detail: &str) -> String {
    if detail.is_empty() { name.into() } else { format!("{name} ({detail})") }
}

fn size(report: &Report, parameters: &[&TensorInfo]) -> String {
    let mut by_type = BTreeMap::<&str, u64>::new();
    for (dtype, bytes) in parameters.iter().filter_map(|info| info.dtype.as_deref().zip(info.bytes)) {
        let sum = by_type.entry(dtype).or_default();
        *sum = sum.saturating_add(bytes as u64);
    }
    let count = match report.parameters {
        Some(count) => format!("{} parameters in {} tensors", HumanCount(count), report.tensors),
        None => format!("{} tensors, of unknown shapes", report.tensors),
    };
    let types: Vec<_> = by_type.iter().map(|(dtype, &bytes)| format!("{} of {dtype}", HumanBytes(bytes))).collect();
    with_detail(&count, &types.join(", "))
}

/// As `--set` takes it, without what is off or unknown.
fn config(report: &Report) -> Option<String> {
    fn show(value: &Value) -> String {
        match value {
            Value::String(text) => text.clone(),
            Value::Array(items) => items.iter().map(show).collect::<Vec<_>>().join(","),
            Value::Object(fields) => fields.get("name").or(fields.get("type")).map_or_else(|| value.to_string(), show),
            _ => value.to_string(),
        }
    }
    let fields = report.config.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key, show(value)));
    let fields: Vec<_> =
        fields.filter(|(_, value)| !value.is_empty()).map(|(key, value)| format!("{key}={value}")).collect();
    (!fields.is_empty()).then(|| fields.join("  "))
}

fn step(report: &Report) -> Option<String> {
    let others: Vec<_> = report.steps.iter().filter(|&&step| Some(step) != report.step).map(u64::to_string).collect();
    let others = match &others[..] {
        [] => String::new(),
        [first, _, _, _, .., last] => format!("--step picks one of {} others, from {first} to {last}", others.len()),
        _ => format!("--step also takes {}", others.join(", ")),
    };
    report.step.map(|step| with_detail(&step.to_string(), &others))
}

fn optimizer(state: &Optimizer) -> String {
    let values = state.elements.map(|count| format!("{} values in ", HumanCount(count))).unwrap_or_default();
    let absent = if state.absent > 0 {
        format!("{} are not on disk, which running does not mind", state.absent)
    } else {
        String::new()
    };
    with_detail(&format!("{}: {values}{} tensors", state.name.unwrap_or("unknown"), state.tensors), &absent)
}

fn sharding(parameters: &[&TensorInfo]) -> Option<String> {
    let mut by_axis = BTreeMap::<&str, usize>::new();
    for axis in parameters.iter().filter_map(|info| info.partition.as_ref()).flatten().flatten() {
        *by_axis.entry(axis).or_default() += 1;
    }
    let chunked = parameters.iter().filter(|info| info.chunks.is_some() && info.chunks != info.shape).count();
    let partitions = by_axis.iter().map(|(axis, count)| format!("{count} tensors partitioned over '{axis}'"));
    let facts: Vec<_> =
        partitions.chain((chunked > 0).then(|| format!("{chunked} stored in several chunks"))).collect();
    (!facts.is_empty()).then(|| facts.join("; "))
}

fn cells(name: &str, info: &TensorInfo) -> Vec<String> {
    let shape = info.shape.as_ref().map(|shape| format!("{shape:?}"));
    vec![printable(name).into_owned(), shape.unwrap_or_default(), info.dtype.clone().unwrap_or_default()]
}

fn folded_tensors(parameters: &[&TensorInfo]) -> Vec<String> {
    let rows = fold(parameters.iter().copied()).into_iter().map(|row| {
        let count = if row.count > 1 { format!("× {}", row.count) } else { String::new() };
        [cells(&row.name(), row.example), vec![count]].concat()
    });
    at_most(table(rows.collect()), false)
}

fn every_tensor(entries: &[Entry]) -> Vec<String> {
    let row = |Entry { info, stats }: &Entry| {
        let axes = info.partition.iter().flatten().map(|axis| axis.as_deref().unwrap_or("-")).collect::<Vec<_>>();
        let partition =
            if axes.iter().all(|&axis| axis == "-") { String::new() } else { format!("over ({})", axes.join(", ")) };
        let chunks =
            info.chunks.as_ref().filter(|_| info.chunks != info.shape).map(|chunks| format!("chunks {chunks:?}"));
        let stats = stats.map(|s| {
            format!("min {:<10.3e} max {:<10.3e} mean {:<10.3e} std {:.3e}", s.min, s.max, s.mean, s.standard_deviation)
        });
        let rest = vec![printable(&partition).into_owned(), chunks.unwrap_or_default(), stats.unwrap_or_default()];
        [cells(&info.name, info), rest].concat()
    };
    table(entries.iter().map(row).collect())
}

fn table(rows: Vec<Vec<String>>) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(WIDTH);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).filter(|&(_, &width)| width > 0);
        cells.map(|(cell, &width)| format!("  {cell:width$}")).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

fn adapter(adapter: &AdapterReport) -> Vec<String> {
    let ranks: Vec<_> = adapter.ranks.iter().map(usize::to_string).collect();
    let modules: Vec<_> = adapter.modules.iter().map(String::as_str).collect();
    let mut lines = vec![adapter.path.clone()];
    lines
        .extend((!ranks.is_empty()).then(|| format!("LoRA of rank {} on {}", ranks.join(" and "), modules.join(", "))));
    lines.extend((!adapter.replaced.is_empty()).then(|| format!("replaces {}", adapter.replaced.join(", "))));
    lines.extend(adapter.base.iter().map(|base| format!("trained on {base}")));
    lines
}
