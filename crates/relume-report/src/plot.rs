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
/// The most characters of a panel's name.
const NAME: usize = 18;
const STYLE: &str = "text{font:12px sans-serif;fill:#333}.value{text-anchor:end}.step{text-anchor:middle}\
                     .frame{fill:none;stroke:#bbb}.zero{stroke:#ddd}polyline{fill:none;stroke-linejoin:round}\
                     .done{stroke:#1f5fbf;stroke-width:2}.foreseen{stroke:#e08a1e;opacity:.7}circle{fill:#1f5fbf}\
                     .predicted{stroke:#e08a1e;stroke-width:1.5}";

/// One step of an episode.
pub struct Actions<'a> {
    /// The action that was carried out.
    pub next: &'a Vec<f32>,
    /// The actions that the policy predicted, from this step on.
    pub chunk: &'a [Vec<f32>],
}

/// Actions of successive steps, which are one line in each panel.
struct Line<'a> {
    class: &'static str,
    first_step: usize,
    actions: &'a [Vec<f32>],
    has_dots: bool,
}

/// Writes a panel for each number of an action.
pub fn plot_actions(steps: &[Actions<'_>], path: &Path, force: bool) -> Result<()> {
    let numbers = steps.iter().map(|step| step.next.len()).min().unwrap_or(0);
    let names: Vec<_> = (0..numbers).map(|number| format!("a{number}")).collect();
    let done: Vec<_> = steps.iter().map(|step| step.next.clone()).collect();
    let plans = steps.iter().enumerate();
    let plans =
        plans.map(|(first_step, step)| Line { class: "foreseen", first_step, actions: step.chunk, has_dots: false });
    let lines: Vec<_> = plans.chain([Line { class: "done", first_step: 0, actions: &done, has_dots: true }]).collect();
    plot("Actions over time: carried out in blue, each chunk's plan in orange", &names, &lines, path, force)
}

/// Writes a panel for each name. Each episode is its demonstrated actions and its predicted ones, and they follow
/// one another.
pub fn plot_replays(names: &[&str], episodes: &[[&[Vec<f32>]; 2]], path: &Path, force: bool) -> Result<()> {
    let (mut lines, mut first_step) = (Vec::new(), 0);
    for &[demonstrated, predicted] in episodes {
        lines.push(Line { class: "done", first_step, actions: demonstrated, has_dots: false });
        lines.push(Line { class: "predicted", first_step, actions: predicted, has_dots: false });
        first_step += demonstrated.len();
    }
    plot(
        "Held-out episodes, one after another: the demonstration in blue, the policy in orange",
        names,
        &lines,
        path,
        force,
    )
}

fn plot(title: &str, names: &[impl AsRef<str>], lines: &[Line<'_>], path: &Path, force: bool) -> Result<()> {
    relume_formats::extension::check_file(path, &["svg"])?;
    if names.is_empty() {
        return Err(Diagnostic::input("there are no actions to plot"));
    }
    let last = lines.iter().map(|line| line.first_step + line.actions.len()).max().unwrap_or(0).max(2) - 1;
    let x = |step: usize| LEFT + 8.0 + (RIGHT - LEFT - 16.0) * step as f64 / last as f64;
    let bottom = TOP + PITCH * names.len() as f64;
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{0}" viewBox="0 0 {WIDTH} {0}">"#,
            bottom + 16.0
        ),
        format!(r#"<style>{STYLE}</style><rect width="100%" height="100%" fill="white"/>"#),
        format!(r#"<text x="{LEFT}" y="22">{title}</text>"#),
        format!(r#"<text x="12" y="{bottom}">step</text>"#),
    ];
    svg.extend(names.iter().enumerate().flat_map(|(number, name)| panel(lines, number, name.as_ref(), &x)));
    let ticks = (0..=last).step_by(last.div_ceil(12));
    svg.extend(ticks.map(|step| format!(r#"<text class="step" x="{:.1}" y="{bottom}">{step}</text>"#, x(step))));

    let mut file = AtomicFile::create(path, force)?;
    writeln!(file, "{}\n</svg>", svg.join("\n")).at(path)?;
    file.commit()
}

fn panel(lines: &[Line<'_>], number: usize, name: &str, x: &dyn Fn(usize) -> f64) -> Vec<String> {
    let values = |line: &Line<'_>| -> Vec<f64> {
        line.actions.iter().filter_map(|action| action.get(number)).map(|&value| value.into()).collect()
    };
    let all = || lines.iter().flat_map(values);
    let (low, high) = (all().fold(f64::INFINITY, f64::min), all().fold(f64::NEG_INFINITY, f64::max));
    let top = TOP + PITCH * number as f64;
    let y = |value: f64| top + 8.0 + (HEIGHT - 16.0) * if high > low { (high - value) / (high - low) } else { 0.5 };
    // A name is a dataset's, and must not become markup.
    let name: String = name.chars().filter(|c| c.is_alphanumeric() || " ._-/".contains(*c)).take(NAME).collect();

    let mut svg = vec![
        format!(r#"<rect class="frame" x="{LEFT}" y="{top}" width="{}" height="{HEIGHT}"/>"#, RIGHT - LEFT),
        format!(r#"<text x="12" y="{}">{name}</text>"#, top + HEIGHT / 2.0 + 4.0),
    ];
    let label =
        |value| format!(r#"<text class="value" x="{}" y="{:.1}">{value:.4}</text>"#, LEFT - 6.0, y(value) + 4.0);
    svg.extend([low, high].map(label));
    svg.extend((low < 0.0 && high > 0.0).then(|| format!(r#"<path class="zero" d="M{LEFT} {:.1}H{RIGHT}"/>"#, y(0.0))));
    for line in lines {
        let points: Vec<_> = (line.first_step..).zip(values(line)).map(|(step, value)| (x(step), y(value))).collect();
        let listed: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        svg.push(format!(r#"<polyline class="{}" points="{}"/>"#, line.class, listed.join(" ")));
        let dots = points.iter().filter(|_| line.has_dots);
        svg.extend(dots.map(|(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="2"/>"#)));
    }
    svg
}
