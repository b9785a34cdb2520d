//! A real server on loopback. The real clients meet it in `tests/interop`.

mod access;
mod faults;
mod generation;
mod limits;
mod privacy;
mod robots;
mod support;
