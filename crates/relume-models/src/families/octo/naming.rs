//! Octo's parameters, and where Flax keeps them.

use super::config::{Config, Diffusion, Discrete, Group, POOLING_HEADS};
use super::tokenizer::{Encoder, Tokenizer};
use super::vision::{Layer, Resnet, Stem};
use crate::contract::{Naming, Role, Step, Stored};

pub const ROOT: &str = "octo_transformer";
pub const BLOCKS: &str = "octo_transformer/BlockTransformer_0/Transformer_0";
pub const HEAD: &str = "heads_action";

pub fn positions_name(group: &str) -> String {
    format!("{ROOT}/{group}_pos_embedding")
}

pub fn t5_scope(tokenizer: &str) -> String {
    format!("{ROOT}/task_tokenizers_{tokenizer}/hf_model/")
}

pub fn enumerate(c: &Config) -> Naming {
    let mut table = Table { naming: Naming::default(), c };
    if let Some(language) = &c.language {
        table.naming = language.encoder.flax_naming(&t5_scope(&language.name));
        let group = format!("task_{}", language.name);
        table.projection(&group, language.encoder.width);
        table.positions(&group, &[language.tokens]);
    }
    for group in c.groups().filter(|&group| group != Group::TaskCopy) {
        let name = c.name(group);
        table.positions(&name, &[c.max_window, c.tokens(group)]);
        let Group::Observed(index) = group else { continue };
        let tokenizer = &c.observations[index];
        table.projection(&name, tokenizer.output()[1]);
        match &tokenizer.encoder {
            Encoder::Stem(stem) => table.stem(&name, tokenizer, stem),
            Encoder::Resnet(resnet) => table.resnet(&name, tokenizer, resnet),
            Encoder::Numbers { .. } => {}
        }
    }
    for index in 0..c.layers {
        let (name, scope) = (format!("blocks.{index}"), format!("{BLOCKS}/encoderblock_{index}"));
        table.norm(&format!("{name}.attention.norm"), &format!("{scope}/LayerNorm_0"), c.width);
        table.attention(&name, &scope, c.heads);
        table.norm(&format!("{name}.mlp.norm"), &format!("{scope}/LayerNorm_1"), c.width);
        table.mlp(&format!("{name}.mlp"), &format!("{scope}/MlpBlock_0"), [c.width, c.hidden, c.width]);
    }
    table.norm("norm", &format!("{BLOCKS}/encoder_norm"), c.width);

    if c.attention_pooling {
        let scope = format!("{HEAD}/map_head");
        table.naming.add(
            "pool.probe",
            &[c.head_tokens(), c.width],
            Role::Embedding,
            Stored::plain(format!("{scope}/probe"), &[1, c.head_tokens(), c.width]),
        );
        table.attention("pool", &scope, POOLING_HEADS);
        table.norm("pool.mlp.norm", &format!("{scope}/LayerNorm_0"), c.width);
        table.mlp("pool.mlp", &format!("{scope}/MlpBlock_0"), [c.width, 4 * c.width, c.width]);
    }
    let numbers = c.horizon * c.action_dim;
    match (c.diffusion, c.discrete) {
        (Some(diffusion), _) => table.diffusion(diffusion),
        (_, Some(Discrete { tokens, bins })) => {
            table.dense("logits", &format!("{HEAD}/vocab_proj"), &[c.width], &[numbers / tokens * bins.count]);
        }
        _ => table.dense("regression", &format!("{HEAD}/mean_proj"), &[c.width], &[numbers]),
    }
    // The head's thin layers take no time, and their errors would go straight into the actions.
    let is_thin = |name: &str| {
        ["regression", "logits"].contains(&name) || (name.starts_with("diffusion.") && !name.contains(".blocks."))
    };
    for parameter in table.naming.parameters.iter_mut().filter(|p| p.role == Role::Matrix && is_thin(&p.name)) {
        parameter.role = Role::LowRank;
    }
    table.naming
}

struct Table<'a> {
    naming: Naming,
    c: &'a Config,
}

impl Table<'_> {
    fn values(&mut self, name: String, stored: String, shape: &[usize]) {
        self.naming.add(name, shape, Role::Values, Stored::plain(stored, shape));
    }

    fn norm(&mut self, name: &str, scope: &str, width: usize) {
        self.values(name.into(), format!("{scope}/scale"), &[width]);
        self.values(format!("{name}.bias"), format!("{scope}/bias"), &[width]);
    }

    /// Flax's kernels have the axes of their inputs first, and either side may have several.
    fn dense(&mut self, name: &str, scope: &str, inputs: &[usize], outputs: &[usize]) {
        let kernel =
            Stored { transposed: true, ..Stored::plain(format!("{scope}/kernel"), &[inputs, outputs].concat()) };
        self.naming.add(name, &[outputs.iter().product(), inputs.iter().product()], Role::Matrix, kernel);
        self.values(format!("{name}.bias"), format!("{scope}/bias"), outputs);
    }

    fn mlp(&mut self, name: &str, scope: &str, [inputs, hidden, outputs]: [usize; 3]) {
        self.dense(&format!("{name}.up"), &format!("{scope}/Dense_0"), &[inputs], &[hidden]);
        self.dense(&format!("{name}.down"), &format!("{scope}/Dense_1"), &[hidden], &[outputs]);
    }

    fn attention(&mut self, name: &str, scope: &str, heads: usize) {
        let (whole, split) = ([self.c.width], [heads, self.c.width / heads]);
        for part in ["query", "key", "value", "out"] {
            let (inputs, outputs) = if part == "out" { (&split[..], &whole[..]) } else { (&whole[..], &split[..]) };
            let scope = format!("{scope}/MultiHeadDotProductAttention_0/{part}");
            self.dense(&format!("{name}.attention.{part}"), &scope, inputs, outputs);
        }
    }

    fn projection(&mut self, group: &str, inputs: usize) {
        self.dense(&format!("{group}.projection"), &format!("{ROOT}/{group}_projection"), &[inputs], &[self.c.width]);
    }

    fn positions(&mut self, group: &str, axes: &[usize]) {
        let stored = Stored::plain(positions_name(group), &[&[1], axes, &[self.c.width]].concat());
        self.naming.add(format!("{group}.positions"), &[axes.iter().product(), self.c.width], Role::Embedding, stored);
    }

    /// As values, because it is standardised, or cut into a frame's channels and a goal's, before it is packed.
    fn convolution(&mut self, name: &str, scope: &str, layer: &Layer, has_bias: bool) {
        self.values(format!("{name}.kernel"), format!("{scope}/kernel"), &layer.kernel_shape());
        if has_bias {
            self.values(format!("{name}.bias"), format!("{scope}/bias"), &[layer.outputs]);
        }
    }

    fn stem(&mut self, group: &str, tokenizer: &Tokenizer, stem: &Stem) {
        let scope = format!("{ROOT}/observation_tokenizers_{}/{}_0", tokenizer.name, stem.class);
        let (layers, last) = stem.layers(tokenizer.image_shape());
        for (index, layer) in layers.iter().enumerate() {
            let name = format!("{group}.stem.{index}");
            self.convolution(&name, &format!("{scope}/StdConv_{index}"), layer, true);
            self.norm(&format!("{name}.norm"), &format!("{scope}/GroupNorm_{index}"), layer.outputs);
        }
        let scope = format!("{scope}/embedding");
        if layers.is_empty() {
            self.convolution(&format!("{group}.stem.patches"), &scope, &last, true);
        } else {
            self.dense(&format!("{group}.stem.embedding"), &scope, &last.kernel_shape()[..3], &[last.outputs]);
        }
    }

    fn resnet(&mut self, group: &str, tokenizer: &Tokenizer, resnet: &Resnet) {
        let scope = format!("{ROOT}/observation_tokenizers_{}/{}_0", tokenizer.name, resnet.class);
        let mut add = |name: &str, scope: &str, suffix: &str, layer: &Layer| {
            self.convolution(&format!("{group}.stem.{name}"), &format!("{scope}/conv{suffix}"), layer, false);
            self.norm(&format!("{group}.stem.{name}.norm"), &format!("{scope}/gn{suffix}"), layer.outputs);
        };
        let layers = resnet.layers(tokenizer.image_shape());
        add("root", &scope, "_root", &layers.root);
        for unit in &layers.units {
            let (name, scope) = (unit.name(), format!("{scope}/{}", unit.name().replace('.', "/")));
            for (layer, number) in unit.layers.iter().zip(["1", "2", "3"]) {
                add(&format!("{name}.{number}"), &scope, number, layer);
            }
            unit.projection.iter().for_each(|layer| add(&format!("{name}.projection"), &scope, "_proj", layer));
        }
    }

    fn diffusion(&mut self, Diffusion { time_dim, hidden, blocks, layer_norm, .. }: Diffusion) {
        let (scope, actions) = (format!("{HEAD}/diffusion_model"), self.c.horizon * self.c.action_dim);
        self.values("diffusion.frequencies".into(), format!("{scope}/time_preprocess/kernel"), &[time_dim / 2, 1]);
        self.mlp("diffusion.time", &format!("{scope}/cond_encoder"), [time_dim, 2 * time_dim, time_dim]);

        // One kernel reads three inputs that change at different rates, so each gets its own rows of it.
        let (scope, mut start) = (format!("{scope}/reverse_network"), 0);
        let kernel =
            Stored::transposed(format!("{scope}/Dense_0/kernel"), &[hidden, time_dim + self.c.width + actions]);
        for (part, inputs) in [("time", time_dim), ("readout", self.c.width), ("actions", actions)] {
            let stored = kernel.clone().then([Step::Rows(start..start + inputs)]);
            self.naming.add(format!("diffusion.from_{part}"), &[hidden, inputs], Role::Matrix, stored);
            start += inputs;
        }
        self.values("diffusion.from_time.bias".into(), format!("{scope}/Dense_0/bias"), &[hidden]);
        for index in 0..blocks {
            let (name, scope) = (format!("diffusion.blocks.{index}"), format!("{scope}/MLPResNetBlock_{index}"));
            if layer_norm {
                self.norm(&format!("{name}.norm"), &format!("{scope}/LayerNorm_0"), hidden);
            }
            self.mlp(&name, &scope, [hidden, 4 * hidden, hidden]);
        }
        self.dense("diffusion.out", &format!("{scope}/Dense_1"), &[hidden], &[actions]);
    }
}
