// Part of every kernel. Upper-case names that no file defines are constants that `kernel.rs` puts in front.

// Rows within a binding: where the first starts, and the step to the next.
alias View = vec2<u32>;

fn at(view: View, row: u32, column: u32) -> u32 {
    return view.x + row * view.y + column;
}

// Stands for an index or a size that is not given.
const NONE = 0xffffffffu;
// Stands for minus infinity, which WGSL cannot write.
const LOWEST = -3.0e38;
