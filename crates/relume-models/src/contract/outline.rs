//! A model's architecture as data, which the page draws.

use serde::Serialize;

/// Columns, from left to right.
pub type Outline = Vec<Column>;

/// Steps from top to bottom.
#[derive(Clone, Debug, Serialize)]
pub struct Column {
    /// What goes in at the top. Empty if that comes from other columns.
    pub input: String,
    /// What it does.
    pub steps: Vec<Node>,
    /// What comes out at the bottom. Empty if that goes to another column.
    pub output: &'static str,
}

/// A part of a column.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
#[allow(missing_docs)]
pub enum Node {
    Block(Block),
    /// The branches read the output of `before`, and are added to its input, by way of `after` if there is one.
    Residual {
        before: Block,
        branches: Vec<Block>,
        after: Option<Block>,
    },
    Repeated {
        times: usize,
        steps: Vec<Node>,
    },
}

/// What a block does, which gives it its colour.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Kind {
    Embedding,
    Convolution,
    Norm,
    Attention,
    Cross,
    Mlp,
    Head,
}

/// One box of the diagram.
#[derive(Clone, Debug, Serialize)]
pub struct Block {
    kind: Kind,
    title: &'static str,
    detail: String,
    /// How its parameters' names start, with `#` for a layer's number. The longest match owns a parameter.
    parameters: Vec<String>,
    /// Whether its weights are another block's.
    pub tied: bool,
    /// The columns that feed it.
    pub from: Vec<usize>,
}

impl Block {
    /// It holds the parameters whose names start with `scope` and one of `parts`. `#` stands for a layer's number.
    pub fn new(kind: Kind, title: &'static str, detail: impl Into<String>, scope: &str, parts: &[&str]) -> Self {
        let parameters = parts.iter().map(|part| format!("{scope}{part}")).collect();
        Self { kind, title, detail: detail.into(), parameters, tied: false, from: Vec::new() }
    }

    /// The norm of this name.
    pub fn norm(title: &'static str, name: &str) -> Self {
        Self::new(Kind::Norm, title, "", "", &[name])
    }

    /// The parameter `embedding`.
    pub fn embedding(vocabulary: usize, width: usize) -> Self {
        Self::new(Kind::Embedding, "Embedding", format!("{vocabulary} tokens × {width}"), "", &["embedding"])
    }

    /// The parameter `head`.
    pub fn head(width: usize, vocabulary: usize, tied: bool) -> Self {
        Self { tied, ..Self::new(Kind::Head, "Head", format!("{width} → {vocabulary}"), "", &["head"]) }
    }

    /// The stream passes this norm, and `branches` are added to it.
    pub fn before(self, branches: impl Into<Vec<Self>>) -> Node {
        Node::Residual { before: self, branches: branches.into(), after: None }
    }
}

impl From<Block> for Node {
    fn from(block: Block) -> Self {
        Self::Block(block)
    }
}

/// Such as "8 heads of 64".
pub fn heads(count: usize, size: usize) -> String {
    format!("{count} head{} of {size}", if count == 1 { "" } else { "s" })
}

/// Such as "512 → 2048 → 512, GELU".
pub fn mlp(width: usize, hidden: usize, activation: &str) -> String {
    format!("{width} → {hidden} → {width}, {activation}")
}
