use anyhow::Result;
use relume::DeviceInfo;

use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let devices = relume::devices();
        if self.json {
            return Ok(terminal::json_line(&devices)?);
        }
        let width = devices.iter().map(|info| info.name.chars().count()).max().unwrap_or(0);
        for DeviceInfo { device, name, kind, driver, .. } in &devices {
            terminal::line(&format!("{:6} {kind:11} {name:width$}  {driver}", device.to_string()))?;
        }
        if !cfg!(feature = "gpu") {
            terminal::say("GPUs are not listed, as this relume was built without `--features gpu`");
        } else if devices.len() == 1 {
            terminal::say("no GPU was found; one needs a driver for Vulkan, Metal or Direct3D 12");
        }
        Ok(())
    }
}
