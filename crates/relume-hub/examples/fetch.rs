//! `fetch OWNER/NAME [REVISION]`: brings a model into the cache, and prints where it is.

use relume_hub::{Hub, Progress, Want};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let repo = arguments.next().ok_or("usage: fetch OWNER/NAME [REVISION]")?;
    let want = Want::Model { format: None, step: None, optimizer_state: false, side_files: Vec::new() };
    let mut report = |Progress { file, done, total }: Progress<'_>| {
        if done == total {
            eprintln!("{file}: {total} bytes");
        }
    };
    println!("{}", Hub::from_env().fetch(&repo, arguments.next().as_deref(), &want, &mut report)?.display());
    Ok(())
}
