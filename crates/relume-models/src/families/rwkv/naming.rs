//! Where the trainer, transformers and the ncnn converter keep an RWKV's parameters.

use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_formats::{Checkpoint, Format};

use super::graph::Lifted;
use super::stack::{CONTEXT, HEAD_EPSILON, Stack};
use crate::contract::{Naming, Role, Step, Stored, count_layers, no_tensors, shape_of};

/// What state tuning trains: the first state of a layer's WKV, as `[heads, values, keys]`.
const TIME_STATE: &str = "time_state";

/// The modules whose names differ between checkpoints of tensors.
#[derive(Clone, Copy)]
pub struct Names {
    embedding: &'static str,
    blocks: &'static str,
    embedding_norm: &'static str,
    time: &'static str,
    channel: &'static str,
    final_norm: &'static str,
}

pub const TRAINER: Names = Names {
    embedding: "emb",
    blocks: "blocks.",
    embedding_norm: "ln0",
    time: "att",
    channel: "ffn",
    final_norm: "ln_out",
};
pub const TRANSFORMERS: Names = Names {
    embedding: "rwkv.embeddings",
    blocks: "rwkv.blocks.",
    embedding_norm: "pre_ln",
    time: "attention",
    channel: "feed_forward",
    final_norm: "rwkv.ln_out",
};

impl Names {
    /// Those under which the first layer's time mixing has one of these tensors.
    pub fn having(checkpoint: &Checkpoint, leaves: &[&str]) -> Option<Self> {
        let has = |names: &Self| leaves.iter().any(|leaf| checkpoint.get(&names.time_tensor(0, leaf)).is_some());
        [TRAINER, TRANSFORMERS].into_iter().find(has)
    }

    pub fn time_tensor(&self, layer: usize, leaf: &str) -> String {
        format!("{}{layer}.{}.{leaf}", self.blocks, self.time)
    }

    /// The last two sizes of a tensor of time mixing.
    pub fn time_sides(&self, checkpoint: &Checkpoint, layer: usize, leaf: &str) -> Result<[usize; 2]> {
        sides(checkpoint, &self.time_tensor(layer, leaf))
    }

    /// What the shapes give. The tensor `by_head` of time mixing is `[heads, head_size]`.
    pub fn stack(&self, checkpoint: &Checkpoint, by_head: &str) -> Result<Stack> {
        let [vocabulary, width] = sides(checkpoint, &format!("{}.weight", self.embedding))?;
        Ok(Stack {
            vocabulary,
            width,
            layers: count_layers(checkpoint, self.blocks),
            head_size: self.time_sides(checkpoint, 0, by_head)?[1],
            hidden: sides(checkpoint, &format!("{}0.{}.key.weight", self.blocks, self.channel))?[0],
            embedding_norm: true,
            head_epsilon: HEAD_EPSILON,
            context: CONTEXT,
            time_state: checkpoint.parameters().any(|tensor| tensor.name.ends_with(TIME_STATE)),
        })
    }
}

/// The error for a checkpoint that holds a tuned state and nothing else.
pub fn refuse_lone_state(checkpoint: &Checkpoint) -> Option<Diagnostic> {
    Names::having(checkpoint, &[TIME_STATE])?;
    let remedy = message!("open the model that it was tuned for, and give this file as {}", setting("time_state"));
    let is_alone = checkpoint.parameters().all(|tensor| tensor.name.ends_with(TIME_STATE));
    is_alone.then(|| Diagnostic::file("it is a tuned state of an RWKV, and not a model").remedy(remedy))
}

fn sides(checkpoint: &Checkpoint, name: &str) -> Result<[usize; 2]> {
    let sides = shape_of(checkpoint, name).and_then(<[usize]>::last_chunk);
    Ok(*sides.ok_or_else(|| format!("the parameter {name} is missing or is not a matrix"))?)
}

/// How a checkpoint holds the model.
pub enum Origin {
    Tensors(Names),
    Graph(Lifted),
}

/// A parameter's name among tensors, and the blob that its layer makes in the lowered graph.
type Places<'a> = [&'a str; 2];

/// A naming in the making. Every name that its methods take is within the current module.
pub struct Table<'a> {
    origin: &'a Origin,
    checkpoint: &'a Checkpoint,
    naming: Naming,
    scopes: Scopes,
}

/// How the names of the current module start.
#[derive(Default)]
struct Scopes {
    ours: String,
    tensor: String,
    blob: String,
}

impl Table<'_> {
    pub fn is_graph(&self) -> bool {
        matches!(self.origin, Origin::Graph(_))
    }

    pub fn add(&mut self, ours: &str, shape: &[usize], role: Role, stored: Stored) {
        self.naming.add(format!("{}{ours}", self.scopes.ours), shape, role, stored);
    }

    /// `array` counts the arrays of a graph's layer. Origins differ in their axes of size 1.
    pub fn stored(&self, [tensor, blob]: Places<'_>, array: usize, shape: &[usize]) -> Stored {
        let blob = format!("{}{blob}", self.scopes.blob);
        let name = match self.origin {
            Origin::Tensors(_) => format!("{}{tensor}", self.scopes.tensor),
            Origin::Graph(lifted) => lifted.tensor(&blob, array).unwrap_or(&blob).to_owned(),
        };
        let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let is_alike = |found: &&[usize]| {
            squeezed(found) == squeezed(shape) && (squeezed(shape).len() <= 1 || found.first() == shape.first())
        };
        let shape = shape_of(self.checkpoint, &name).filter(is_alike).unwrap_or(shape);
        Stored::plain(name, shape)
    }

    pub fn values(&mut self, ours: &str, places: Places<'_>, shape: &[usize]) {
        let stored = match shape {
            // The trainer gives a vector the axes of a batch and of time.
            &[width] if !self.is_graph() => self.stored(places, 0, &[1, 1, width]),
            _ => self.stored(places, 0, shape),
        };
        self.add(ours, &[shape.iter().product()], Role::Values, stored);
    }

    /// A vector that is a tensor of its own, but in a graph is one `row` of a stack.
    pub fn stacked_in_graph(&mut self, ours: &str, places: Places<'_>, row: usize, stack: [usize; 2]) {
        if !self.is_graph() {
            return self.values(ours, places, &stack[1..]);
        }
        let stored = self.stored(places, 0, &stack).then([Step::Select { axis: 0, index: row }]);
        self.add(ours, &stack[1..], Role::Values, stored);
    }

    fn norm(&mut self, ours: &str, [module, blob]: Places<'_>, size: usize) {
        for (array, (suffix, leaf)) in [("", "weight"), (".bias", "bias")].into_iter().enumerate() {
            let stored = self.stored([&format!("{module}.{leaf}"), blob], array, &[size]);
            self.add(&format!("{ours}{suffix}"), &[size], Role::Values, stored);
        }
    }

    /// A graph's matrices are all `[inputs, outputs]`, and so are the low-rank ones among tensors.
    pub fn matrix(&mut self, ours: &str, places: Places<'_>, [outputs, inputs]: [usize; 2], role: Role) {
        let transposed = role == Role::LowRank || self.is_graph();
        let stored = self.stored(places, 0, &if transposed { [inputs, outputs] } else { [outputs, inputs] });
        self.add(ours, &[outputs, inputs], role, Stored { transposed, ..stored });
    }

    /// A tensor that may be there, and plays no part.
    pub fn unused(&mut self, places: Places<'_>) {
        self.naming.unused.push(self.stored(places, 0, &[]).name);
    }
}

/// Every parameter. A version adds those of each layer's two mixings, but for the norms and time mixing's output.
pub fn enumerate(
    origin: &Origin,
    stack: Stack,
    checkpoint: &Checkpoint,
    time_mixing: impl Fn(&mut Table<'_>, usize),
    channel_mixing: impl Fn(&mut Table<'_>),
) -> Naming {
    let names = if let Origin::Tensors(names) = origin { names } else { &TRAINER };
    let mut table = Table { origin, checkpoint, naming: Naming::default(), scopes: Default::default() };
    let (width, vocabulary) = (stack.width, [stack.vocabulary, stack.width]);
    let embedding = table.stored([&format!("{}.weight", names.embedding), "emb"], 0, &vocabulary);
    table.add("embedding", &vocabulary, Role::Embedding, embedding);
    if stack.embedding_norm {
        table.norm("embedding_norm", [&format!("{}0.{}", names.blocks, names.embedding_norm), "ln0"], width);
    }
    for index in 0..stack.layers {
        let block = format!("{}{index}.", names.blocks);
        table.scopes = Scopes { ours: format!("{index}.time."), tensor: block.clone(), blob: format!("att_{index}_") };
        table.norm("norm", ["ln1", "xx"], width);
        table.scopes.tensor = format!("{block}{}.", names.time);
        time_mixing(&mut table, index);
        table.matrix("output", ["output.weight", "x_out"], [width; 2], Role::Matrix);
        table.norm("head_norm", ["ln_x", "x_gn"], width);
        // A state that comes as a file of its own has the trainer's names, whatever the model's are.
        if checkpoint.get(&TRAINER.time_tensor(index, TIME_STATE)).is_some() {
            table.scopes.tensor = TRAINER.time_tensor(index, "");
        }
        if stack.time_state {
            table.values("state", [TIME_STATE; 2], &[stack.heads(), stack.head_size, stack.head_size]);
        } else {
            table.unused([TIME_STATE; 2]);
        }

        table.scopes =
            Scopes { ours: format!("{index}.channel."), tensor: block.clone(), blob: format!("ffn_{index}_") };
        table.norm("norm", ["ln2", "xx"], width);
        table.scopes.tensor = format!("{block}{}.", names.channel);
        channel_mixing(&mut table);
    }
    table.scopes = Default::default();
    table.norm("norm", [names.final_norm, "norm_head"], width);
    table.matrix("head", ["head.weight", "logits"], vocabulary, Role::Head);
    if table.is_graph() {
        table.unused(["model_info"; 2]);
    }
    table.naming
}

/// A model's naming under each of the names that tensors can have.
pub fn in_tensors(enumerate: impl Fn(&Origin, &Checkpoint) -> Naming) -> Vec<Naming> {
    [TRAINER, TRANSFORMERS].map(|names| enumerate(&Origin::Tensors(names), &no_tensors(Format::Pytorch))).into()
}
