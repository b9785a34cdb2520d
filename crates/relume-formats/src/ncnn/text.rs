//! The text of a `.param` file. Like ncnn, this reads words and not lines.

use super::parameters::{self, LIST_KEY};
use super::{Graph, Layer, Parameters, Value};
use crate::error::Parsed;
use crate::limits;

pub const MAGIC: &str = "7767517";

/// Whether a text holds the header of a graph.
pub fn is_in(text: &str) -> bool {
    header(text).is_some()
}

/// The counts of layers and blobs, and the words after them.
fn header(text: &str) -> Option<(usize, usize, Words<'_>)> {
    let mut words = Words { rest: text, line: 1 };
    while words.find(|&word| word == MAGIC).is_some() {
        let mut after = words.clone();
        if let (Some(layers), Some(blobs)) = (after.count_word(), after.count_word()) {
            return Some((layers, blobs, after));
        }
    }
    None
}

pub fn parse(text: &str) -> Parsed<(Graph, Vec<Layer>)> {
    let Some((layer_count, blob_count, mut words)) = header(text) else {
        return Err(format!("it does not start as an ncnn graph does: {MAGIC}, then the counts of layers and blobs"));
    };
    let mut layers: Vec<Layer> = Vec::new();
    // Words that cannot start a layer end the graph: they may be the rest of a web page.
    while let Some((kind, name, bottoms, tops)) = words.layer_start() {
        let (line, parameters) = (words.line, Parameters::default());
        let (kind, name) = (kind.to_owned(), name.to_owned());
        let mut layer = Layer { kind, name, bottoms: Vec::new(), tops: Vec::new(), parameters, tensors: Vec::new() };
        match words.finish_layer(&mut layer, bottoms, tops) {
            Ok(()) if layers.len() == limits::TENSORS => return Err(format!("it has over {} layers", layers.len())),
            Ok(()) => layers.push(layer),
            Err(_) if layers.len() >= layer_count => break,
            Err(cause) => return Err(format!("line {line}, {}: {cause}", layer.title())),
        }
    }
    let uncounted = if layer_count > 0 { layers.split_off(layer_count.min(layers.len())) } else { Vec::new() };
    let found = layers.len();
    let last = layers.last().map_or("the header".into(), Layer::title);
    match words.next() {
        _ if found == layer_count && found > 0 => Ok((Graph::assemble(layers, blob_count)?, uncounted)),
        _ if found == layer_count => Err("it has no layers".into()),
        Some(word) if found < layer_count => Err(format!(
            "its header counts {layer_count} layers, but after {found} of them and {last}, line {} has \"{word:.40}\" \
             where a layer's type, name and two counts should start",
            words.line
        )),
        _ => Err(format!(
            "its header counts {layer_count} layers, but it has {found}, ending with {last}; \
             get the whole file, or correct the first number of the header"
        )),
    }
}

#[derive(Clone)]
struct Words<'a> {
    rest: &'a str,
    /// The line of the last word.
    line: usize,
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let start = self.rest.trim_start();
        self.line += self.rest[..self.rest.len() - start.len()].matches('\n').count();
        let mut end = start.find(char::is_whitespace).unwrap_or(start.len());
        // A quoted value may hold spaces.
        if let Some((_, value)) = key_and_value(&start[..end]).filter(|(_, value)| value.starts_with('"')) {
            let inside = end - value.len() + 1;
            let closing = start[inside..].find(['"', '\n']).filter(|&at| start[inside + at..].starts_with('"'));
            end = closing.map_or(end, |at| end.max(inside + at + 1));
        }
        self.rest = &start[end..];
        (end > 0).then(|| &start[..end])
    }
}

impl<'a> Words<'a> {
    fn count_word(&mut self) -> Option<usize> {
        self.next()?.parse().ok()
    }

    /// A type, a name and two counts. Nothing is consumed unless all four are there.
    fn layer_start(&mut self) -> Option<(&'a str, &'a str, usize, usize)> {
        let mut after = self.clone();
        let start = (after.next()?, after.next()?, after.count_word()?, after.count_word()?);
        *self = after;
        Some(start)
    }

    fn finish_layer(&mut self, layer: &mut Layer, bottoms: usize, tops: usize) -> Parsed<()> {
        let is_name = |word: &&str| key_and_value(word).is_none();
        layer.bottoms = self.take(bottoms).take_while(is_name).map(String::from).collect();
        if layer.bottoms.len() == bottoms {
            layer.tops = self.take(tops).take_while(is_name).map(String::from).collect();
        }
        let named = layer.bottoms.len() + layer.tops.len();
        if layer.bottoms.len() < bottoms || layer.tops.len() < tops {
            return Err(format!("it counts {bottoms} bottoms and {tops} tops, but names {named} blobs"));
        }
        if layer.tops.iter().chain([&layer.name]).any(|name| name.len() > limits::NAME_BYTES) {
            return Err(format!("it has a name of over {} bytes", limits::NAME_BYTES));
        }
        while let Some((key, text)) = self.clone().next().and_then(key_and_value) {
            self.next();
            let is_counted = key <= LIST_KEY;
            let id = parameters::id(if is_counted { LIST_KEY - key } else { key })?;
            let value = if is_counted { counted_list(text) } else { value(text) };
            layer.parameters.set(id, value.map_err(|cause| format!("parameter {id} {cause}"))?);
        }
        Ok(())
    }
}

fn key_and_value(word: &str) -> Option<(i32, &str)> {
    let (key, value) = word.split_once('=')?;
    Some((key.parse().ok()?, value))
}

fn value(text: &str) -> Parsed<Value> {
    if let Some(quoted) = text.strip_prefix('"') {
        quoted.strip_suffix('"').map(|text| Value::Text(text.into())).ok_or_else(|| "lacks its closing quote".into())
    } else if text.starts_with(|first: char| first.is_ascii_alphabetic()) {
        Ok(Value::Text(text.into()))
    } else if text.contains(',') {
        list(text)
    } else if is_float(text) {
        float(text).map(Value::Float)
    } else {
        int(text).map(Value::Int)
    }
}

fn counted_list(text: &str) -> Parsed<Value> {
    let (count, items) = text.split_once(',').unwrap_or((text, ""));
    let found = items.split_terminator(',').count();
    if count.parse() == Ok(found) { list(items) } else { Err(format!("counts {count:.20} items, but has {found}")) }
}

fn list(text: &str) -> Parsed<Value> {
    let items = text.split_terminator(',');
    match is_float(text) {
        true => items.map(float).collect::<Parsed<_>>().map(Value::Floats),
        false => items.map(int).collect::<Parsed<_>>().map(Value::Ints),
    }
}

fn is_float(text: &str) -> bool {
    text.contains(['.', 'e', 'E'])
}

fn int(text: &str) -> Parsed<i32> {
    text.parse().map_err(|_| format!("has \"{text:.40}\", which is not a 32-bit whole number"))
}

/// Writers round the largest f32 up, and mean it and not infinity.
fn float(text: &str) -> Parsed<f32> {
    let number = text.parse().ok().filter(|_| text.contains(|c: char| c.is_ascii_digit()));
    let number: f32 = number.ok_or_else(|| format!("has \"{text:.40}\", which is not a number"))?;
    Ok(number.clamp(f32::MIN, f32::MAX))
}
