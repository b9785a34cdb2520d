//! The config of a causal transformer.

use relume_compute::{Activation, Mask};
use relume_diagnostic::Result;
use relume_formats::Checkpoint;
use serde::{Deserialize, Serialize};

use crate::contract::outline::{self, Block, Column, Kind, Node, Outline};
use crate::contract::{
    ConfigBuilder, Fields, Initialiser, MOST_LAYERS, Parameter, Role, check, check_sizes, fields_of,
};
use crate::layers::activation::Named;
use crate::layers::rope::{Rotary, Scaling, narrowed};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub layers: usize,
    pub heads: usize,
    /// By default, `heads`.
    key_value_heads: Option<usize>,
    /// By default, `width / heads`.
    head_size: Option<usize>,
    /// The width of the MLP.
    pub hidden: usize,
    pub activation: Named,
    pub epsilon: f32,
    /// How much of a head is rotated: by default, all.
    rotary_size: Option<usize>,
    pub rope_theta: f64,
    pub rope_scaling: Option<Scaling>,
    /// How many positions a layer sees, from `window_from_layer` on.
    pub window: Option<usize>,
    #[serde(default)]
    pub window_from_layer: usize,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    pub head_bias: bool,
    /// Whether each head of the queries and keys is normalised.
    pub head_norms: bool,
    pub tied: bool,
    pub context: usize,
    pub end_tokens: Vec<u32>,
}

impl Config {
    /// Layers with no biases, windows or scaling, for a model that has no head and takes no ids.
    pub fn of_layers(
        layers: usize,
        [width, hidden]: [usize; 2],
        [heads, key_value_heads, head_size]: [usize; 3],
        activation: Activation,
        epsilon: f32,
    ) -> Self {
        Self {
            vocabulary: 1,
            width,
            layers,
            heads,
            key_value_heads: Some(key_value_heads),
            head_size: Some(head_size),
            hidden,
            activation: Named(activation),
            epsilon,
            rotary_size: None,
            rope_theta: 10_000.0,
            rope_scaling: None,
            window: None,
            window_from_layer: 0,
            qkv_bias: false,
            out_bias: false,
            mlp_bias: false,
            head_bias: false,
            head_norms: false,
            tied: false,
            context: 1,
            end_tokens: Vec::new(),
        }
    }

    pub fn finish(builder: &mut ConfigBuilder<'_>) -> Result<Self> {
        let config: Self = builder.finish()?;
        config.check().map(|()| config)
    }

    pub fn key_value_heads(&self) -> usize {
        self.key_value_heads.unwrap_or(self.heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_size.unwrap_or(self.width / self.heads.max(1))
    }

    pub fn rotary_size(&self) -> usize {
        self.rotary_size.unwrap_or(self.head_size())
    }

    /// The same maths, spelled as every container can spell it.
    pub fn canonical(&self) -> Self {
        let window = self.window.filter(|_| self.window_from_layer < self.layers);
        Self {
            key_value_heads: Some(self.key_value_heads()),
            head_size: Some(self.head_size()),
            rotary_size: Some(self.rotary_size()),
            rope_theta: narrowed(self.rope_theta),
            rope_scaling: self.rope_scaling.as_ref().and_then(|own| own.canonical(self.rotary_size(), self.rope_theta)),
            window_from_layer: window.map_or(0, |_| self.window_from_layer),
            window,
            ..self.clone()
        }
    }

    pub fn maths(&self) -> Fields {
        fields_of(&self.canonical())
    }

    /// As transformers draws a parameter.
    pub fn initialiser(source: &Checkpoint, parameter: &Parameter) -> Initialiser {
        let deviation = source.settings.config.as_ref().and_then(|config| config.get("initializer_range")?.as_f64());
        match parameter.role {
            Role::Values => Initialiser::Constant(if parameter.name.ends_with(".bias") { 0.0 } else { 1.0 }),
            _ => Initialiser::Normal(deviation.unwrap_or(0.02) as f32),
        }
    }

    /// The diagram, given the title of the family's norm and what a layer makes of its attention and its MLP.
    pub fn outline(&self, norm: &'static str, mlp: &'static str, layer: impl Fn([Block; 2]) -> Vec<Node>) -> Outline {
        let mut shape = outline::heads(self.heads, self.head_size());
        shape.extend((self.key_value_heads() != self.heads).then(|| format!(", {} KV", self.key_value_heads())));
        shape += &self.window.map_or(", RoPE".into(), |window| format!(", window {window}"));
        let attention = Block::new(Kind::Attention, "Causal attention", shape, "#.", &["query", "key", "value", "out"]);
        let widths = outline::mlp(self.width, self.hidden, self.activation.title());
        let mlp = Block::new(Kind::Mlp, mlp, widths, "#.", &["gate", "up", "down"]);
        let steps = vec![
            Block::embedding(self.vocabulary, self.width).into(),
            Node::Repeated { times: self.layers, steps: layer([attention, mlp]) },
            Block::norm(norm, "norm").into(),
            Block::head(self.width, self.vocabulary, self.tied).into(),
        ];
        vec![Column { input: "tokens".into(), steps, output: "logits" }]
    }

    pub fn mask(&self, layer: usize) -> Mask {
        self.window.filter(|_| layer >= self.window_from_layer).map_or(Mask::Causal, Mask::Window)
    }

    pub fn rotary(&self) -> Result<Rotary> {
        let size = self.rotary_size();
        let fits = size.is_multiple_of(2) && (2..=self.head_size()).contains(&size);
        check(fits, format!("rotary_size is {size}, and must be even and within a head of {}", self.head_size()))?;
        Rotary::new(size, self.rope_theta, self.rope_scaling.as_ref())
    }

    pub fn check(&self) -> Result<()> {
        check_sizes(&[
            ("vocabulary", self.vocabulary),
            ("width", self.width),
            ("layers", self.layers),
            ("heads", self.heads),
            ("key_value_heads", self.key_value_heads()),
            ("head_size", self.head_size()),
            ("hidden", self.hidden),
            ("window", self.window.unwrap_or(1)),
            ("context", self.context),
        ])?;
        check(self.layers <= MOST_LAYERS, format!("over {MOST_LAYERS} layers"))?;
        check(self.heads.is_multiple_of(self.key_value_heads()), "heads must be a multiple of key_value_heads")?;
        check(self.head_size().is_multiple_of(2), "head_size must be even")?;
        check(self.epsilon >= 0.0 && self.epsilon.is_finite(), "epsilon must not be negative")?;
        self.rotary().map(drop)
    }
}
