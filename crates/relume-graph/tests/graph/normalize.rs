use crate::support::*;

#[test]
fn normalize_divides_by_the_length_over_pixels_channels_or_both() {
    // Two channels of two pixels.
    let x = [3.0, 0.0, 4.0, 12.0];
    let root = 160f32.sqrt();
    let cases: [(&str, &[f32], [f32; 4]); 6] = [
        ("0=1 4=1 1=1 3=1 2=0.0", &[13.0], x),
        ("0=1 4=0 1=0 3=2 2=0.0", &[2.0, root], [2.0, 0.0, 4.0, 12.0]),
        ("0=0 4=1 1=1 3=1 2=0.0", &[1.0], [0.6, 0.0, 0.8, 1.0]),
        ("0=0 4=1 1=1 3=1 2=25.0 9=0", &[13.0], [39.0 / 50f32.sqrt(), 0.0, 52.0 / 50f32.sqrt(), 12.0]),
        ("0=0 4=1 1=1 3=1 2=10.0 9=1", &[1.0], [0.3, 0.0, 0.4, 1.0]),
        ("0=0 4=1 1=1 3=1 2=100.0 9=2", &[1.0], [0.3, 0.0, 0.4, 1.0]),
    ];
    for (parameters, scales, expected) in cases {
        let net = Net::new(&[&format!("Normalize n 1 1 x y {parameters}")], scales);
        let [y] = outputs(&net.compile(&[2, 1, 2]), &x);
        assert!(y.len() == 4 && y.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{parameters}: {y:?}");
    }
}
