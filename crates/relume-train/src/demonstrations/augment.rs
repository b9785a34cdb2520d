//! Octo's augmentation of pictures: a crop, then brightness, contrast, saturation and hue, each clipped to 0 and 1.

use super::unit;
use crate::random::Random;

/// The draws that one camera's frames and goal share.
pub struct Augmentation {
    /// For each row and each column of the result, where it lies in the picture.
    rows: Vec<Tap>,
    columns: Vec<Tap>,
    brightness: f32,
    contrast: f32,
    saturation: f32,
    /// In sixths of a circle.
    hue: f32,
}

/// Two neighbours, and the weight of the second.
#[derive(Clone, Copy)]
struct Tap(usize, usize, f32);

impl Augmentation {
    pub fn draw(random: &mut Random, [height, width]: [usize; 2], crops: bool) -> Self {
        let mut uniform = |low: f32, high: f32| low + (high - low) * unit(random) as f32;
        let (area, ratio) = (uniform(0.8, 1.0), uniform(0.9f32.ln(), 1.1f32.ln()).exp());
        let mut taps = |size: usize, area: f32| {
            let side = if crops { area.sqrt().min(1.0) } else { 1.0 };
            let start = uniform(0.0, 1.0 - side) * (size - 1) as f32;
            let tap =
                |place: f32| Tap((place as usize).min(size - 1), (place as usize + 1).min(size - 1), place.fract());
            (0..size).map(|at| tap(start + side * at as f32)).collect()
        };
        let (rows, columns) = (taps(height, area / ratio), taps(width, area * ratio));
        Self {
            rows,
            columns,
            brightness: uniform(-0.1, 0.1),
            contrast: uniform(0.9, 1.1),
            saturation: uniform(0.9, 1.1),
            hue: 6.0 * uniform(-0.05, 0.05),
        }
    }

    pub fn apply(&self, rgb: &mut [u8]) {
        // A plane for each channel, so that the loops over them are vectorised.
        let mut planes = self.crop(rgb);
        for plane in &mut planes {
            plane.iter_mut().for_each(|value| *value = clip(*value + self.brightness));
            let mean = sum(plane) / plane.len() as f32;
            plane.iter_mut().for_each(|value| *value = clip((*value - mean) * self.contrast + mean));
        }
        let [red, green, blue] = &mut planes;
        for ((red, green), blue) in red.iter_mut().zip(green.iter_mut()).zip(blue.iter_mut()) {
            [*red, *green, *blue] = self.recolour(*red, *green, *blue);
        }
        for (((pixel, red), green), blue) in rgb.as_chunks_mut().0.iter_mut().zip(red).zip(green).zip(blue) {
            *pixel = [(255.5 * *red) as u8, (255.5 * *green) as u8, (255.5 * *blue) as u8];
        }
    }

    /// Bilinear, with the corners aligned, and from bytes to 0 and 1.
    fn crop(&self, rgb: &[u8]) -> [Vec<f32>; 3] {
        let width = self.columns.len();
        let (mut planes, mut line) = ([(); 3].map(|()| vec![0.0; rgb.len() / 3]), vec![0.0; 3 * width]);
        for (row, &Tap(above, below, weight)) in self.rows.iter().enumerate() {
            let [above, below] = [above, below].map(|row| &rgb[3 * width * row..][..3 * width]);
            for ((value, &above), &below) in line.iter_mut().zip(above).zip(below) {
                *value = (f32::from(above) + (f32::from(below) - f32::from(above)) * weight) * (1.0 / 255.0);
            }
            for (channel, plane) in planes.iter_mut().enumerate() {
                for (value, &Tap(left, right, weight)) in plane[width * row..].iter_mut().zip(&self.columns) {
                    let (left, right) = (line[3 * left + channel], line[3 * right + channel]);
                    *value = left + (right - left) * weight;
                }
            }
        }
        planes
    }

    /// Scales the saturation and turns the hue, in one trip through HSV and without branches.
    #[inline(always)] // As a call it would keep its loop from being vectorised.
    fn recolour(&self, red: f32, green: f32, blue: f32) -> [f32; 3] {
        let value = red.max(green).max(blue);
        let chroma = value - red.min(green).min(blue);
        let (sector, rise) = if value == green { (2.0, blue - red) } else { (4.0, red - green) };
        let (sector, rise) = if value == red { (0.0, green - blue) } else { (sector, rise) };
        let hue = sector + rise / chroma.max(1e-9) + self.hue;
        let chroma = (chroma * self.saturation).min(value);
        // A channel is full within one sixth of its own hue, and empty beyond two.
        let channel = |own: f32| {
            let distance = (hue - own).abs();
            value - chroma * clip(distance.min(6.0 - distance) - 1.0)
        };
        [channel(0.0), channel(2.0), channel(4.0)]
    }
}

fn clip(value: f32) -> f32 {
    value.clamp(0.0, 1.0)
}

/// In eight lanes, which the compiler may not choose by itself.
fn sum(values: &[f32]) -> f32 {
    let (chunks, rest) = values.as_chunks::<8>();
    let lanes = chunks.iter().fold([0.0; 8], |sums, chunk| std::array::from_fn(|lane| sums[lane] + chunk[lane]));
    lanes.iter().chain(rest).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Purpose;

    /// The textbook's way through HSV.
    fn slowly([red, green, blue]: [f32; 3], saturation: f32, turn: f32) -> [f32; 3] {
        let (value, least) = (red.max(green).max(blue), red.min(green).min(blue));
        let hue = match value - least {
            0.0 => 0.0,
            chroma if value == red => (green - blue) / chroma,
            chroma if value == green => 2.0 + (blue - red) / chroma,
            chroma => 4.0 + (red - green) / chroma,
        };
        let (hue, chroma) = ((hue + turn).rem_euclid(6.0), value * ((1.0 - least / value) * saturation).min(1.0));
        let middle = chroma * (1.0 - (hue % 2.0 - 1.0).abs());
        let (c, m) = (chroma, middle);
        let sectors = [[c, m, 0.0], [m, c, 0.0], [0.0, c, m], [0.0, m, c], [m, 0.0, c], [c, 0.0, m]];
        sectors[hue as usize % 6].map(|channel| channel + value - chroma)
    }

    #[test]
    fn colours_change_as_they_do_through_hsv() {
        let mut random = Random::new(Purpose::Noise, 1);
        for _ in 0..2000 {
            let it = Augmentation::draw(&mut random, [1, 1], false);
            let pixel = [(); 3].map(|()| (random.bits() % 8 + 1) as f32 / 8.0);
            let (fast, slow) = (it.recolour(pixel[0], pixel[1], pixel[2]), slowly(pixel, it.saturation, it.hue));
            assert!(fast.iter().zip(slow).all(|(a, b)| (a - b).abs() < 1e-5), "{pixel:?}: {fast:?} and {slow:?}");
        }
    }
}
