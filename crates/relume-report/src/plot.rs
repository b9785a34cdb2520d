//! Actions over time, as an SVG picture.

use std::io::Write;
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_formats::AtomicFile;

const WIDTH: f64 = 760.0;
/// The edges of each panel's frame, its height, and the distance from one to the next.
const LEFT: f64 = 130.0;
const RIGHT: f64 = 740.0;
const HEIGHT: f64 = 72.0;
const PITCH: f64 = 88.0;
const TOP: f64 = 36.0;
const STYLE: &str = "text{font:12px sans-serif;fill:#333}.value{text-anchor:end}.step{text-anchor:middle}\
                     .frame{fill:none;stroke:#bbb}.zero{stroke:#ddd}polyline{fill:none;stroke-linejoin:round}\
                     .done{stroke:#1f5fbf;stroke-width:2}.foreseen{stroke:#e08a1e;opacity:.7}circle{fill:#1f5fbf}";

/// One step of an episode.
pub struct Actions<'a> {
    /// The action that was carried out.
    pub next: &'a Vec<f32>,
    /// The actions that the policy predicted, from this step on.
    pub chunk: &'a [Vec<f32>],
}

/// Writes a panel for each number of an action.
pub fn plot_actions(steps: &[Actions<'_>], path: &Path, force: bool) -> Result<()> {
    relume_formats::extension::check_file(path, &["svg"])?;
    let numbers = steps
        .iter()
        .map(|step| step.next.len())
        .min()
        .ok_or_else(|| Diagnostic::input("there are no actions to plot"))?;
    let last = steps.iter().enumerate().map(|(step, actions)| step + actions.chunk.len()).max().unwrap_or(0).max(2) - 1;
    let x = |step: usize| LEFT + 8.0 + (RIGHT - LEFT - 16.0) * step as f64 / last as f64;
    let bottom = TOP + PITCH * numbers as f64;
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{0}" viewBox="0 0 {WIDTH} {0}">"#,
            bottom + 16.0
        ),
        format!(r#"<style>{STYLE}</style><rect width="100%" height="100%" fill="white"/>"#),
        format!(
            r#"<text x="{LEFT}" y="22">Actions over time: carried out in blue, each chunk's plan in orange</text>"#
        ),
        format!(r#"<text x="12" y="{bottom}">step</text>"#),
    ];
    svg.extend((0..numbers).flat_map(|number| panel(steps, number, &x)));
    let ticks = (0..=last).step_by(last.div_ceil(12));
    svg.extend(ticks.map(|step| format!(r#"<text class="step" x="{:.1}" y="{bottom}">{step}</text>"#, x(step))));

    let mut file = AtomicFile::create(path, force)?;
    writeln!(file, "{}\n</svg>", svg.join("\n")).at(path)?;
    file.commit()
}

fn panel(steps: &[Actions<'_>], number: usize, x: &dyn Fn(usize) -> f64) -> Vec<String> {
    let values = |actions: &mut dyn Iterator<Item = &Vec<f32>>| -> Vec<f64> {
        actions.filter_map(|action| action.get(number)).map(|&value| value.into()).collect()
    };
    let done = values(&mut steps.iter().map(|step| step.next));
    let foreseen: Vec<_> = steps.iter().map(|step| values(&mut step.chunk.iter())).collect();
    let all = || foreseen.iter().flatten().chain(&done).copied();
    let (low, high) = (all().fold(f64::INFINITY, f64::min), all().fold(f64::NEG_INFINITY, f64::max));
    let top = TOP + PITCH * number as f64;
    let y = |value: f64| top + 8.0 + (HEIGHT - 16.0) * if high > low { (high - value) / (high - low) } else { 0.5 };
    let line = |class: &str, first: usize, values: &[f64]| {
        let points = (first..).zip(values).map(|(step, &value)| format!("{:.1},{:.1}", x(step), y(value)));
        format!(r#"<polyline class="{class}" points="{}"/>"#, points.collect::<Vec<_>>().join(" "))
    };

    let mut svg = vec![
        format!(r#"<rect class="frame" x="{LEFT}" y="{top}" width="{}" height="{HEIGHT}"/>"#, RIGHT - LEFT),
        format!(r#"<text x="12" y="{}">a{number}</text>"#, top + HEIGHT / 2.0 + 4.0),
    ];
    let label =
        |value| format!(r#"<text class="value" x="{}" y="{:.1}">{value:.4}</text>"#, LEFT - 6.0, y(value) + 4.0);
    svg.extend([low, high].map(label));
    svg.extend((low < 0.0 && high > 0.0).then(|| format!(r#"<path class="zero" d="M{LEFT} {:.1}H{RIGHT}"/>"#, y(0.0))));
    svg.extend(foreseen.iter().enumerate().map(|(step, chunk)| line("foreseen", step, chunk)));
    svg.push(line("done", 0, &done));
    svg.extend(
        done.iter()
            .enumerate()
            .map(|(step, &value)| format!(r#"<circle cx="{:.1}" cy="{:.1}" r="2"/>"#, x(step), y(value))),
    );
    svg
}
