//! Too little memory, a lost device, and numbers that f16 cannot hold.

use relume_compute::{Attention, Backend, CacheShape, Capacity, Epilogue, Error, Mask, Span};
use relume_gpu::{Gpu, GpuOptions};
use relume_tensor::{DType, Tensor};

use crate::subjects::{device, open};
use crate::support::*;

const MIB: usize = 1 << 20;
const SHAPE: CacheShape = CacheShape { layers: 1, heads: 1, head_size: 64, compact: true };
const PLAIN: Attention<'static, Gpu> =
    Attention { heads: 1, scale: 1.0, soft_cap: None, mask: Mask::None, bias: None, dropout: None };

/// With 2 MiB beside the 8 that any backend takes.
fn cramped() -> Option<Gpu> {
    Some(Gpu::new(device()?, GpuOptions { memory_bytes: Some(10 * MIB), ..GpuOptions::default() }).unwrap())
}

fn room(positions: usize) -> Capacity {
    Capacity { held: 0, certain: positions, possible: positions }
}

#[track_caller]
fn is_full<T>(gpu: &Gpu, outcome: Result<T, Error>) {
    let message = outcome.err().expect("it is refused").to_string();
    assert!(message.contains("not enough memory") && message.contains(&gpu.device().adapter().name), "{message}");
}

#[test]
fn parameters_that_do_not_fit_fail_the_loading() {
    let Some(gpu) = cramped() else { return };
    let large = Tensor::from_f32(vec![1024, 1024], vec![1.0; MIB]);
    gpu.vector(vec![1.0; 100]);
    gpu.check_loaded().unwrap();
    gpu.table(large.clone());
    is_full(&gpu, gpu.check_loaded());
    is_full(&gpu, gpu.matrix(&plain(&large)));
}

#[test]
fn a_refusal_spoils_what_follows_from_it_and_nothing_else() {
    let Some(gpu) = cramped() else { return };
    let (small, mut large, mut derived) = (buffer(&gpu, &noise(1, 192), 192), Default::default(), Default::default());
    gpu.select(&small, &[0; 8192], &mut large);
    gpu.select(&large, &[0], &mut derived);
    assert_eq!(values(&gpu, &small), noise(1, 192));
    is_full(&gpu, gpu.read(&derived, &mut Vec::new()));

    let (mut cache, mut out) = (gpu.cache(SHAPE), Default::default());
    let mut attend = |slot, x| {
        let spans = &[Span { rows: 1, position: 0, slot, keys: 1 }];
        gpu.reserve(&mut cache, slot, room(1)).unwrap();
        gpu.append_kv(x, spans, &mut cache, 0);
        gpu.attend(&PLAIN, &small, spans, &cache, 0, &mut out);
        gpu.read(&out, &mut Vec::new())
    };
    is_full(&gpu, attend(0, &derived));
    attend(1, &small).unwrap();
    attend(0, &small).unwrap();
}

#[test]
fn a_refusal_spoils_only_its_own_rows_of_a_state_until_they_start_again() {
    let Some(gpu) = cramped() else { return };
    let (good, mut large, mut bad) = (buffer(&gpu, &noise(1, 192), 192), Default::default(), Default::default());
    gpu.select(&good, &[0; 8192], &mut large);
    gpu.select(&large, &[0], &mut bad);
    let shift = |state: &mut _, x, slot, position| {
        let mut out = Default::default();
        gpu.shift(x, &[Span { rows: 1, position, slot, keys: position + 1 }], state, &mut out);
        gpu.read(&out, &mut Vec::new())
    };
    let (mut state, mut moved) = (buffer(&gpu, &[0.0; 2 * 192], 192), Default::default());
    is_full(&gpu, shift(&mut state, &bad, 0, 0));
    shift(&mut state, &good, 1, 1).unwrap();
    gpu.select(&state, &[1, 0], &mut moved);
    is_full(&gpu, shift(&mut moved, &good, 1, 1));
    shift(&mut moved, &good, 0, 2).unwrap();
    shift(&mut moved, &good, 1, 0).unwrap();

    // All of this one came from what was refused.
    gpu.select(&large, &[0, 0], &mut state);
    shift(&mut state, &good, 0, 0).unwrap();
    is_full(&gpu, shift(&mut state, &good, 1, 1));
}

#[test]
fn a_growing_cache_is_not_held_twice() {
    let Some(gpu) = cramped() else { return };
    let mut cache = gpu.cache(CacheShape { layers: 8, ..SHAPE });
    gpu.reserve(&mut cache, 0, room(512)).unwrap();
    gpu.reserve(&mut cache, 1, room(256)).unwrap();
    (0..2).for_each(|slot| gpu.release(&mut cache, slot));
    values(&gpu, &buffer(&gpu, &noise(1, MIB / 3), MIB / 3));
}

#[test]
fn a_cache_takes_only_what_it_uses_and_says_when_that_is_too_much() {
    let Some(gpu) = cramped() else { return };
    let mut cache = gpu.cache(SHAPE);
    gpu.reserve(&mut cache, 0, Capacity { possible: 1 << 20, ..room(10) }).unwrap();
    is_full(&gpu, gpu.reserve(&mut cache, 1, room(1 << 14)));
    gpu.reserve(&mut cache, 1, room(5000)).unwrap();
    is_full(&gpu, gpu.reserve(&mut cache, 2, room(5000)));
    gpu.release(&mut cache, 1);
    gpu.reserve(&mut cache, 2, room(5000)).unwrap();
}

#[test]
fn memory_that_is_only_kept_for_reuse_is_given_up() {
    let Some(gpu) = cramped() else { return };
    for count in [MIB / 4, MIB / 3, MIB / 5] {
        assert_eq!(values(&gpu, &buffer(&gpu, &noise(1, count), count)), noise(1, count));
    }
}

#[test]
fn a_lost_device_is_an_error_from_then_on() {
    let Some(device) = open() else { return };
    let gpu = Gpu::new(device.clone(), GpuOptions::default()).unwrap();
    let tensor = floats(DType::F32, [8, 8], &noise(1, 64));
    let (layer, mut x, mut out) =
        (linear(&gpu, &[plain(&tensor)], None), buffer(&gpu, &noise(2, 8), 8), Default::default());
    values(&gpu, &x);
    gpu.scale(2.0, &mut x);
    device.disconnect();
    gpu.linear(&layer, &x, Epilogue::Store(&mut out));
    let outcomes = [
        gpu.read(&out, &mut Vec::new()),
        gpu.argmax(&layer, &x, &mut Vec::new()),
        gpu.matrix(&plain(&tensor)).map(drop),
    ];
    for outcome in outcomes {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains("was lost") && message.contains(&device.adapter().name), "{message}");
    }
}

#[test]
fn a_value_beyond_f16_is_reported_and_not_clipped() {
    for (exact, value, is_held) in [(false, 65_504.0, true), (false, 70_000.0, false), (true, 70_000.0, true)] {
        for [gpu, _] in processors(exact) {
            let (mut cache, mut out, mut got) = (gpu.cache(SHAPE), Default::default(), Vec::new());
            let x = buffer(gpu, &[[0.0; 64], [0.0; 64], [value; 64]].concat(), 192);
            let spans = &[Span { rows: 1, position: 0, slot: 0, keys: 1 }];
            gpu.reserve(&mut cache, 0, room(1)).unwrap();
            gpu.append_kv(&x, spans, &mut cache, 0);
            gpu.attend(&PLAIN, &x, spans, &cache, 0, &mut out);
            match gpu.read(&out, &mut got) {
                Ok(()) => assert!(is_held && got == [value; 64]),
                Err(error) => assert!(!is_held && matches!(error, Error::NotFinite)),
            }
        }
    }
}
