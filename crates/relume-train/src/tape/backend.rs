//! The tape as a [`Backend`], for the operations of a T5 that is fed whole sequences.

use std::ops::Range;

use relume_compute::learn::QueryKeyRanges;
use relume_compute::{
    Activation, Attention, Backend, CacheShape, Capacity, Convolution, Epilogue, LerpWeights, Linear, Mask, Norm,
    Result, Site, Span, Weights, Wkv6, Wkv7, Wkv7Inputs,
};
use relume_models::ParameterStore;
use relume_tensor::Tensor;

use super::{Matrix, Tape, Value, Vector};

/// Nothing is copied: a layer is the result that holds its keys and values, with the rows of each slot.
pub struct Cache {
    head_size: usize,
    layers: Vec<(Value, Vec<Range<usize>>)>,
}

impl ParameterStore for Tape {
    fn lend_vector(&self, name: &str, places: Option<&[usize]>) -> Vector {
        let range = self.parameters[name].range.clone();
        Vector(
            places.map_or_else(|| range.clone().collect(), |places| places.iter().map(|at| range.start + at).collect()),
        )
    }

    fn lend_table(&self, name: &str) -> Matrix {
        self.parameters[name].clone()
    }

    fn lend_matrix(&self, name: &str) -> Matrix {
        self.parameters[name].clone()
    }
}

fn rows(spans: &[Span]) -> impl Iterator<Item = Range<usize>> {
    assert!(spans.iter().enumerate().all(|(slot, span)| (span.slot, span.position) == (slot, 0)));
    spans.iter().scan(0, |next, span| Some(std::mem::replace(next, *next + span.rows)..*next))
}

/// Declares operations that other families or decoding use. Only T5 is ever bound to a tape, so none is reached.
macro_rules! not_in_t5 {
    ($($name:ident($($operand:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&self, $(_: $operand),*) $(-> $result)? {
            unreachable!(concat!("training T5 does not use `", stringify!($name), "`"))
        }
    )*};
}

impl Backend for Tape {
    type Buffer = Value;
    type Vector = Vector;
    type Table = Matrix;
    type Matrix = Matrix;
    type Cache = Cache;

    fn cache(&self, shape: CacheShape) -> Cache {
        Cache { head_size: shape.head_size, layers: vec![Default::default(); shape.layers] }
    }

    fn reserve(&self, _: &mut Cache, _slot: usize, _: Capacity) -> Result<()> {
        Ok(())
    }

    fn gather(&self, table: &Matrix, ids: &[u32], out: &mut Value) {
        *out = self.lock().gather(table, ids);
    }

    fn scale(&self, factor: f32, x: &mut Value) {
        self.lock().mix(factor, None, None, *x);
    }

    fn dropout(&self, site: Site, x: &mut Value) {
        self.lock().mix(1.0, Some(site), None, *x);
    }

    fn norm(&self, norm: &Norm<Self>, x: &Value, out: &mut Value) {
        assert!(!norm.centred && norm.bias.is_none());
        *out = self.lock().norm(&norm.scale, norm.epsilon, *x);
    }

    fn linear(&self, linear: &Linear<Self>, x: &Value, epilogue: Epilogue<'_, Self>) {
        assert!(linear.parts.iter().all(|part| part.bias.is_none()));
        let mut tape = self.lock();
        let y = tape.product(linear.parts.iter().map(|part| part.matrix.clone()).collect(), *x);
        let (addend, out) = match epilogue {
            Epilogue::Store(out) => (None, out),
            Epilogue::AddTo(out) => (Some(*out), out),
            Epilogue::Apply(activations, out) => return *out = tape.activate(activations, linear.dropout, y),
            Epilogue::AddGated { .. } => unreachable!("T5 does not gate its residuals"),
        };
        tape.mix(1.0, linear.dropout, addend, y);
        *out = y;
    }

    fn append_kv(&self, x: &Value, spans: &[Span], cache: &mut Cache, layer: usize) {
        cache.layers[layer] = (*x, rows(spans).collect());
    }

    fn attend(
        &self,
        attention: &Attention<'_, Self>,
        x: &Value,
        spans: &[Span],
        cache: &Cache,
        layer: usize,
        out: &mut Value,
    ) {
        let (&Attention { heads, scale, soft_cap, mask, bias, dropout }, (memory, keys)) =
            (attention, &cache.layers[layer]);
        assert!(scale == 1.0 && soft_cap.is_none() && matches!(mask, Mask::None | Mask::Causal));
        let sequences: Vec<_> =
            rows(spans).zip(keys.clone()).map(|(queries, keys)| QueryKeyRanges { queries, keys }).collect();
        let mut tape = self.lock();
        let attention = super::Attention {
            queries: *x,
            memory: *memory,
            heads,
            head_size: cache.head_size,
            is_causal: mask == Mask::Causal,
            bias: bias.map(|bias| (bias.table.clone(), bias.table.read(&tape.weights))),
            dropout: tape.dropout.of_keys(dropout, heads, &sequences),
            sequences,
        };
        *out = tape.attend(attention);
    }

    not_in_t5! {
        vector(Vec<f32>) -> Vector;
        table(Tensor) -> Matrix;
        matrix(&Weights<'_>) -> Result<Matrix>;
        copy_slot(&mut Cache, usize, usize, usize);
        write(&[f32], usize, &mut Value);
        select(&Value, &[u32], &mut Value);
        copy_row(usize, usize, &mut Value);
        place(&Value, usize, usize, &mut Value);
        add(f32, &Value, &mut Value);
        clamp(&Value, &Value, &mut Value);
        activate(Activation, &mut Value);
        norm_heads(&Norm<Self>, Range<usize>, &mut Value);
        norm_groups(&Norm<Self>, usize, Activation, &mut Value);
        convolve(&Convolution, &Linear<Self>, &Value, Epilogue<'_, Self>);
        linear_apart(&Linear<Self>, &[Activation], &Value, &mut Value);
        rope(&Value, usize, usize, &mut Value);
        shift(&Value, &[Span], &mut Value, &mut Value);
        lerp(&Value, &Value, LerpWeights<'_, Self>, &mut Value);
        wkv6(&Wkv6<Self>, &Value, &Value, &[Span], &mut Value, &mut Value);
        wkv7(&Wkv7<Self>, Wkv7Inputs<'_, Self>, &[Span], &mut Value, &mut Value);
        read(&Value, &mut Vec<f32>) -> Result<()>;
        argmax(&Linear<Self>, &Value, &mut Vec<u32>) -> Result<()>;
    }
}
