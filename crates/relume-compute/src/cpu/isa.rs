//! Choosing an instruction set at run time.

use std::fmt;
use std::str::FromStr;

use super::simd;

/// An instruction set that there are kernels for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    /// Whatever the compiler makes of plain loops.
    Portable,
    /// AArch64's vectors, with the dot-product instructions.
    Neon,
    /// AVX2, FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, VL and VNNI.
    Avx512,
}

impl Isa {
    /// Those that this processor has, from worst to best.
    pub fn available() -> impl Iterator<Item = Self> {
        [Self::Portable, Self::Neon, Self::Avx2, Self::Avx512]
            .into_iter()
            .filter(|&isa| Kernels::up_to(isa).isa() == isa)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_lowercase().as_str() {
            "portable" => Ok(Self::Portable),
            "neon" => Ok(Self::Neon),
            "avx2" => Ok(Self::Avx2),
            "avx512" => Ok(Self::Avx512),
            _ => Err(format!("{name:?} is not an instruction set; use portable, avx2, avx512 or neon")),
        }
    }
}

/// An instruction set, with the proof that it is there.
#[derive(Clone, Copy, Debug)]
pub enum Kernels {
    Portable(simd::Portable),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512),
}

impl Kernels {
    /// The best that this processor has, and no better than `cap`.
    pub fn up_to(cap: Isa) -> Self {
        let best_first = [
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect().map(Self::Neon),
            Some(Self::Portable(simd::Portable)),
        ];
        best_first.into_iter().flatten().find(|kernels| kernels.isa() <= cap).expect("no cap is below portable")
    }

    pub fn isa(self) -> Isa {
        match self {
            Self::Portable(_) => Isa::Portable,
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => Isa::Neon,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => Isa::Avx2,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => Isa::Avx512,
        }
    }
}

/// Evaluates an expression with `$s` bound to the chosen [`Simd`](super::simd::Simd).
macro_rules! dispatch {
    ($kernels:expr, $s:ident => $expression:expr) => {
        match $kernels {
            $crate::cpu::isa::Kernels::Portable($s) => $expression,
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::isa::Kernels::Neon($s) => $expression,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::isa::Kernels::Avx2($s) => $expression,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::isa::Kernels::Avx512($s) => $expression,
        }
    };
}

pub(crate) use dispatch;
