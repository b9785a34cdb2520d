//! ncnn: a graph in `X.param`, whose layers read their weights one after another from `X.bin`.

pub mod weights;

use std::io::Read;
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result};

use super::{Container, Manifest, claims};
use crate::files::folder::{FileHeader, Folder};
use crate::files::map::MappedFile;
use crate::files::paths::{self, is_present};
use crate::files::text::{open_text, read_any_text};
use crate::ncnn::{self, BINARY_MAGIC, Graph, Layer, MAGIC};
use crate::{Checkpoint, Format, OpenOptions};

pub(super) const CONTAINER: Container = Container {
    format: Format::Ncnn,
    has_signature: |file| is_graph(file) || file.start.starts_with(&weights::HALF_TAG.to_le_bytes()),
    claims: |file| claims(file, Format::Ncnn, is_graph_name),
    find,
    open,
    manifest: Some(Manifest { name: "model.ncnn.param", is_in: ncnn::is_in, open: open_pasted }),
};

const BINARY_SUFFIX: &str = ".param.bin";

fn is_graph(file: &FileHeader) -> bool {
    let mut text = Vec::new();
    open_text(&file.start[..]).read_to_end(&mut text).expect("a slice can be read");
    text.trim_ascii_start().starts_with(MAGIC.as_bytes()) || file.start.starts_with(&BINARY_MAGIC)
}

fn is_graph_name(name: &str) -> bool {
    name.ends_with(".param") || name.ends_with(BINARY_SUFFIX)
}

/// The graph beside a file of weights. That is all there is to know one by: it may start with any bytes.
pub(super) fn graph_of(file: &FileHeader) -> Option<PathBuf> {
    let graphs = ["param", "param.bin"].map(|extension| file.path.with_extension(extension));
    graphs.into_iter().find(|graph| file.name.ends_with(".bin") && !is_graph(file) && is_present(graph))
}

fn weights_of(graph: &Path) -> PathBuf {
    match paths::name(graph).ends_with(BINARY_SUFFIX) {
        true => graph.with_extension("").with_extension("bin"),
        false => graph.with_extension("bin"),
    }
}

/// The graphs that have weights, or else those that have none.
fn find(folder: &Folder) -> Vec<PathBuf> {
    let pairs: Vec<_> = folder.files.iter().filter_map(graph_of).collect();
    let lone = folder.files.iter().filter(|file| is_graph_name(&file.name) && (CONTAINER.claims)(file));
    if pairs.is_empty() { lone.map(|file| file.path.clone()).collect() } else { pairs }
}

fn open(path: &Path, _: &OpenOptions) -> Result<Checkpoint> {
    let given = FileHeader::of(path);
    let file = graph_of(&given).map_or(given, |graph| FileHeader::of(&graph));
    let path = &file.path;
    if file.start.starts_with(&BINARY_MAGIC) {
        Ok(checkpoint(path, MappedFile::open(path)?.parse(|file| Graph::parse_binary(&file.bytes))?, &[]))
    } else if file.start.starts_with(&weights::HALF_TAG.to_le_bytes()) {
        let graph = paths::name(&path.with_extension("param")).into_owned();
        Err(Diagnostic::at(path, format!("it holds ncnn weights, which mean nothing without their graph; add {graph}")))
    } else {
        // ncnn takes any bytes for a name.
        let text = read_any_text(path)?;
        // Through `MappedFile::parse`, a saved page or an empty file is reported as such.
        MappedFile::open(path)?.parse(|_| Graph::parse_whole(&text)).map(|(graph, rest)| checkpoint(path, graph, &rest))
    }
}

fn open_pasted(path: &Path, text: &str) -> Result<Checkpoint> {
    Graph::parse_whole(text).at(path).map(|(graph, rest)| checkpoint(path, graph, &rest))
}

fn checkpoint(path: &Path, graph: Graph, uncounted: &[Layer]) -> Checkpoint {
    let mut checkpoint = Checkpoint::new(path, Format::Ncnn, vec![paths::parent(path)]);
    let weights = weights_of(path);
    let fault = if is_present(&weights) && weights != path {
        weights::read(&graph, uncounted, &weights, &mut checkpoint.tensors).err()
    } else {
        let name = paths::name(&weights);
        let no_data = format!("it is an ncnn graph without its weights; running needs {name} beside it");
        weights::list(&graph, path, no_data.as_str().into(), &mut checkpoint.tensors);
        checkpoint.is_manifest = !checkpoint.tensors.is_empty();
        checkpoint.is_manifest.then(|| Diagnostic::at(path, no_data))
    };
    checkpoint.problems.extend(fault);
    checkpoint.notes.extend(uncounted.first().map(|first| {
        let (counted, title) = (graph.layers.len(), first.title());
        Diagnostic::note(format!(
            "the graph's header counts {counted} layers, so, as in ncnn, those from {title} on are left out"
        ))
    }));
    checkpoint.graph = Some(graph);
    checkpoint
}
