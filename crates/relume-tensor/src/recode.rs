//! From one element type to another: rounding, quantising, and moving codes between block layouts.

use std::array::from_fn;
use std::{fmt, thread};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{BlockType, Bytes, DType, GROUP, Group, Levels, Tensor};

/// Elements at a time: whole blocks of every type.
const RUN: usize = 256;
/// The fewest runs that are worth a thread.
const RUNS_PER_THREAD: usize = 1024;

/// Why a tensor cannot be given a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecodeError {
    /// Nothing writes the type from this one, or the rows are not whole blocks of it.
    Unsupported,
    /// A value is too large for the type or its scales, or is not a number and would be quantised away.
    OutOfRange,
}

impl fmt::Display for RecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unsupported => "there is no such conversion",
            Self::OutOfRange => "it has values that the type cannot hold",
        })
    }
}

impl std::error::Error for RecodeError {}

impl BlockType {
    /// Whether floats can be quantised to it.
    pub const fn is_writable(self) -> bool {
        self.weights() <= 2 * GROUP && matches!(self.levels(), Levels::Symmetric { .. } | Levels::Affine { .. })
    }
}

impl Tensor {
    /// The same values as floats or as blocks. Blocks keep their codes wherever the new ones have the same levels and
    /// can share their scales; anything else is quantised as llama.cpp and IPEX-LLM do it.
    pub fn recoded(&self, to: DType) -> Result<Self, RecodeError> {
        let from = self.dtype();
        if from == to {
            return Ok(self.clone());
        }
        let mut out = vec![0; to.byte_count(self.shape()).ok_or(RecodeError::Unsupported)?];
        let [from_run, to_run] = [from, to].map(|dtype| RUN / dtype.unit().0 * dtype.unit().1);
        let threads = thread::available_parallelism().map_or(1, usize::from);
        let share = self.elements().div_ceil(RUN * threads).max(RUNS_PER_THREAD);
        let work = |(bytes, out): (&[u8], &mut [u8])| {
            bytes.chunks(from_run).zip(out.chunks_mut(to_run)).try_for_each(|(bytes, out)| recode(from, bytes, to, out))
        };
        let mut shares = self.bytes().chunks(share * from_run).zip(out.chunks_mut(share * to_run));
        thread::scope(|scope| {
            let own = shares.next();
            let helpers: Vec<_> = shares.map(|share| scope.spawn(move || work(share))).collect();
            own.map_or(Ok(()), work)?;
            helpers.into_iter().try_for_each(|helper| helper.join().expect("recoding does not panic"))
        })?;
        Ok(Self::new(to, self.shape().to_vec(), Bytes::new(out)).expect("the bytes were counted"))
    }
}

fn recode(from: DType, bytes: &[u8], to: DType, out: &mut [u8]) -> Result<(), RecodeError> {
    let (mut values, mut halves) = ([0.0; RUN], [0u16; RUN]);
    let values = &mut values[..bytes.len() / from.unit().1 * from.unit().0];
    let halves = &mut halves[..values.len()];
    from.decode(bytes, values);
    let infinity = match (from, to) {
        (_, DType::F32) => {
            out.copy_from_slice(bytemuck::cast_slice(values));
            return Ok(());
        }
        (DType::Blocks(BlockType::IpexQ4K), DType::Blocks(BlockType::Q4K)) => return regroup_q4_k(bytes, out),
        (_, DType::Blocks(blocks)) if blocks.is_writable() => return to_blocks(from, bytes, values, blocks, out),
        (_, DType::F16) => {
            bytemuck::cast_slice_mut::<_, f16>(halves).convert_from_f32_slice(values);
            f16::INFINITY.to_bits()
        }
        (_, DType::BF16) => {
            bytemuck::cast_slice_mut::<_, bf16>(halves).convert_from_f32_slice(values);
            bf16::INFINITY.to_bits()
        }
        _ => return Err(RecodeError::Unsupported),
    };
    out.copy_from_slice(bytemuck::cast_slice(halves));
    let overflows = halves.iter().zip(values).filter(|(half, value)| *half & 0x7fff == infinity && value.is_finite());
    if overflows.count() == 0 { Ok(()) } else { Err(RecodeError::OutOfRange) }
}

fn to_blocks(from: DType, bytes: &[u8], values: &[f32], to: BlockType, out: &mut [u8]) -> Result<(), RecodeError> {
    let mut groups = [Group::default(); RUN / GROUP];
    let has_codes = match from {
        DType::Blocks(from) if from.levels() == to.levels() => {
            from.unpack(bytes, &mut groups[..values.len() / GROUP]);
            true
        }
        _ => false,
    };
    if !values.iter().fold(true, |all, value| all & value.is_finite()) {
        return Err(RecodeError::OutOfRange);
    }
    let blocks = values.chunks(to.weights()).zip(groups.chunks_mut(to.weights() / GROUP));
    blocks.zip(out.chunks_mut(to.bytes())).try_for_each(|((values, groups), out)| {
        let Group { scales: [scale, _], mins: [min, _], .. } = groups[0];
        if !has_codes || groups.iter().any(|group| (group.scales, group.mins) != ([scale; 2], [min; 2])) {
            quantize(values, to.levels(), groups);
        }
        pack(groups, to, out)
    })
}

/// One scale for all of `values`. Multiplying and adding round apart, as in the quantisers' portable builds.
fn quantize(values: &[f32], levels: Levels, groups: &mut [Group]) {
    let range = |(low, high): (f32, f32), &v: &f32| (if v < low { v } else { low }, if v > high { v } else { high });
    let (low, high) = values.iter().fold((values[0], values[0]), range);
    let largest = low.abs().max(high.abs());
    let (scale, min, offset, top) = match levels {
        Levels::Symmetric { bits: 8 } => (largest / 127.0, 0.0, 0.0, u8::MAX),
        Levels::Symmetric { bits } => {
            let signed = values.iter().find(|value| largest > 0.0 && value.abs() == largest).unwrap_or(&0.0);
            let middle = f32::from(1u8 << (bits - 1));
            (signed / -middle, 0.0, middle + 0.5, (1 << bits) - 1)
        }
        Levels::Affine { bits } => ((high - low) / f32::from((1u8 << bits) - 1), low, 0.5, (1 << bits) - 1),
        _ => unreachable!("the type is writable"),
    };
    let step = Some(scale.recip()).filter(|step| step.is_finite()).unwrap_or(0.0);
    for (group, values) in groups.iter_mut().zip(values.as_chunks::<GROUP>().0) {
        let codes = match top {
            u8::MAX => values.map(|value| (value * step).round() as i8 as u8 ^ 0x80),
            _ => values.map(|value| (((value - min) * step + offset) as u8).min(top)),
        };
        *group = Group::new(codes, scale, min);
    }
}

/// Writes one block, from groups that share a scale.
fn pack(groups: &[Group], to: BlockType, mut out: &mut [u8]) -> Result<(), RecodeError> {
    let mut put = |bytes: &[u8]| out.split_off_mut(..bytes.len()).expect("the block has room").copy_from_slice(bytes);
    let narrow = |value: f32| Some(f16::from_f32(value)).filter(|half| half.is_finite()).ok_or(RecodeError::OutOfRange);
    let Group { scales: [scale, _], mins: [min, _], .. } = groups[0];
    match to {
        BlockType::SymInt8 => put(&scale.to_le_bytes()),
        _ => put(&narrow(scale)?.to_le_bytes()),
    }
    let bits = match to.levels() {
        Levels::Affine { bits } => narrow(min).map(|min| put(&min.to_le_bytes())).map(|()| bits)?,
        Levels::Symmetric { bits } => bits,
        _ => unreachable!("the type is writable"),
    };
    for Group { codes, .. } in groups.iter().filter(|_| bits == 5) {
        put(&codes.iter().rfold(0u32, |fifths, code| fifths << 1 | u32::from(code >> 4)).to_le_bytes());
    }
    match groups {
        _ if bits == 8 => groups.iter().for_each(|group| put(&group.codes.map(|code| code ^ 0x80))),
        [low, high] => put(&nibbles::<GROUP>(&low.codes, &high.codes)),
        _ => put(&nibbles::<{ GROUP / 2 }>(&groups[0].codes, &groups[0].codes[GROUP / 2..])),
    }
    Ok(())
}

fn nibbles<const N: usize>(low: &[u8], high: &[u8]) -> [u8; N] {
    from_fn(|j| low[j] & 15 | high[j] << 4)
}

/// IPEX-LLM gives each scale and minimum a byte, where GGUF has six bits.
fn regroup_q4_k(block: &[u8], out: &mut [u8]) -> Result<(), RecodeError> {
    if block[4..20].iter().any(|&factor| factor > 63) {
        return Err(RecodeError::OutOfRange);
    }
    let mut groups = [Group::default(); RUN / GROUP];
    BlockType::IpexQ4K.unpack(block, &mut groups);
    out[..4].copy_from_slice(&block[..4]);
    for g in 0..4 {
        let [scale, min, late_scale, late_min] = [4, 5, 12, 13].map(|start| block[start + 2 * g]);
        out[4 + g] = scale | (late_scale >> 4) << 6;
        out[8 + g] = min | (late_min >> 4) << 6;
        out[12 + g] = late_scale & 15 | late_min << 4;
        out[16 + GROUP * g..][..GROUP]
            .copy_from_slice(&nibbles::<GROUP>(&groups[2 * g].codes, &groups[2 * g + 1].codes));
    }
    Ok(())
}
