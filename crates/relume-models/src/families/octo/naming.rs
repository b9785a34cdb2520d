//! Octo's parameters, and where Flax keeps them.

use super::config::{Config, Diffusion, Group, POOLING_HEADS};
use super::tokenizer::{Encoder, Stem, Tokenizer, depth};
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
        if let Encoder::Stem(stem) = &tokenizer.encoder {
            table.stem(&name, tokenizer, stem);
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
            &[1, c.width],
            Role::Embedding,
            Stored::plain(format!("{scope}/probe"), &[1, 1, c.width]),
        );
        table.attention("pool", &scope, POOLING_HEADS);
        table.norm("pool.mlp.norm", &format!("{scope}/LayerNorm_0"), c.width);
        table.mlp("pool.mlp", &format!("{scope}/MlpBlock_0"), [c.width, 4 * c.width, c.width]);
    }
    match c.diffusion {
        Some(diffusion) => table.diffusion(diffusion),
        None => table.dense("regression", &format!("{HEAD}/mean_proj"), &[c.width], &[c.horizon * c.action_dim]),
    }
    // The head's thin layers take no time, and their errors would go straight into the actions.
    let is_thin = |name: &str| name == "regression" || (name.starts_with("diffusion.") && !name.contains(".blocks."));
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

    fn stem(&mut self, group: &str, tokenizer: &Tokenizer, stem: &Stem) {
        let scope = format!("{ROOT}/observation_tokenizers_{}/{}_0", tokenizer.name, stem.class);
        let mut channels = depth(&tokenizer.inputs) + depth(&tokenizer.goals);
        for (index, layer) in stem.layers.iter().enumerate() {
            let (name, convolution) = (format!("{group}.stem.{index}"), format!("{scope}/StdConv_{index}"));
            // As values, because it is standardised before it is packed.
            let shape = [layer.kernel, layer.kernel, channels, layer.features];
            self.values(format!("{name}.kernel"), format!("{convolution}/kernel"), &shape);
            self.values(format!("{name}.bias"), format!("{convolution}/bias"), &[layer.features]);
            self.norm(&format!("{name}.norm"), &format!("{scope}/GroupNorm_{index}"), layer.features);
            channels = layer.features;
        }
        let inputs = [stem.patch, stem.patch, channels];
        self.dense(&format!("{group}.stem.embedding"), &format!("{scope}/embedding"), &inputs, &[stem.features]);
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
