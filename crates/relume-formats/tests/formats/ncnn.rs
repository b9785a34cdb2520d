use relume_formats::Format;
use relume_formats::ncnn::{Graph, Value};

use crate::support::{LFS_POINTER, Scratch, assert_complains, assert_says, open, values};

const PARAM: &str = "7767517\n3 3\nInput in 0 1 x 0=3\nInnerProduct fc 1 1 x y 0=1 1=1 2=3 9=2 -23310=1,0.00001\n\
                     Reshape flat 1 1 y z 6=\"-1, 0w\"\n";

fn floats(values: &[f32]) -> Vec<u8> {
    bytemuck::cast_slice(values).to_vec()
}

/// The weights of `PARAM`, given its tagged matrix.
fn bin(tag: u32, matrix: &[u8]) -> Vec<u8> {
    [&tag.to_le_bytes(), matrix, &floats(&[9.0])].concat()
}

fn pair(param: &str, bin: &[u8]) -> Scratch {
    let folder = Scratch::new();
    folder.write("net.ncnn.param", param);
    folder.write("net.ncnn.bin", bin);
    folder
}

#[test]
fn every_tag_is_read_from_either_file_or_the_folder() {
    let table = floats(&std::array::from_fn::<_, 256, _>(|index| index as f32 - 10.0));
    for bin in [
        bin(0, &floats(&[1.0, -2.0, 3.0])),
        bin(0x0002_c056, &floats(&[1.0, -2.0, 3.0])),
        bin(0x0130_6b47, &[0, 0x3c, 0, 0xc0, 0, 0x42, 0xff, 0xff]),
        bin(0x000d_4b38, &[1, 254, 3, 77]),
        bin(1, &[&table[..], &[11, 8, 13, 77]].concat()),
    ] {
        let folder = pair(PARAM, &bin);
        for path in [folder.path("net.ncnn.param"), folder.path("net.ncnn.bin"), folder.root().into()] {
            let checkpoint = open(path);
            assert_eq!((checkpoint.format, &checkpoint.problems[..]), (Format::Ncnn, &[][..]));
            assert_eq!(checkpoint.graph.as_ref().unwrap().layers[1].tensors, ["fc/weight", "fc/bias"]);
            assert_eq!(values(&checkpoint, "fc/weight"), [1.0, -2.0, 3.0]);
            assert_eq!(values(&checkpoint, "fc/bias"), [9.0]);
        }
    }
}

#[test]
fn a_graph_is_written_as_it_was_read() {
    let graph = Graph::parse(PARAM).unwrap();
    assert_eq!(graph.to_string(), PARAM);
    assert_eq!(graph.outputs(), ["z"]);
    assert_eq!(graph.layers[1].parameters.get(10), Some(&Value::Floats(vec![1e-5])));
    let respelt = PARAM.replace("0=1 1=1", "1=1\t  0=1").replace("-23310=1,0.00001", "10=1.000000e-5,");
    assert_eq!(Graph::parse(&respelt).unwrap(), graph);
    assert_ne!(Graph::parse(&PARAM.replace("9=2", "9=1")).unwrap(), graph);
}

#[test]
fn a_lone_graph_is_a_manifest_however_it_was_saved() {
    let folder = Scratch::new();
    let pasted = format!("Raw\n7767517 views\n{PARAM}Terms of use\n");
    for (name, text) in [("a.param", format!("\u{feff}{}", PARAM.replace('\n', "\r\n"))), ("page.txt", pasted)] {
        let checkpoint = open(folder.write(name, text));
        assert!(checkpoint.is_manifest());
        assert_eq!(checkpoint.graph, Graph::parse(PARAM).ok());
        assert_eq!(checkpoint.tensors[0].shape, Some(vec![1, 3]));
        assert_says(&checkpoint.problems[0], ".bin beside it");
    }
    let weightless = open(folder.write("b.param", "7767517 2 2 Input in 0 1 x ReLU r 1 1 x y"));
    assert!(!weightless.is_manifest() && weightless.problems.is_empty());
}

#[test]
fn a_binary_graph_has_numbers_for_names() {
    let slope = 0.5_f32.to_bits().cast_signed();
    let words = [7767517, 2, 2, 16, 0, 1, 0, -233, 15, 1, 1, 0, 1, 0, 1, 1, 1, 2, 3, -23310, 1, slope, -233];
    let folder = Scratch::new();
    folder.write("net.param.bin", bytemuck::cast_slice(&words));
    let checkpoint = open(folder.write("net.bin", bin(0, &floats(&[1.0; 3]))));
    let text = "7767517\n2 2\nInput 0 0 1 0\nInnerProduct 1 1 1 0 1 0=1 1=1 2=3 -23310=1,0.5\n";
    assert_eq!(checkpoint.graph.as_ref().unwrap().to_string(), text);
    assert_eq!(values(&checkpoint, "1/bias"), [9.0]);
    assert_complains(folder.write("net.param.bin", bytemuck::cast_slice(&words[..20])), "layer 1: the file is cut");
}

#[test]
fn weights_that_do_not_fit_name_the_layer() {
    let sound = bin(0, &floats(&[1.0; 3]));
    for (bin, words) in [
        (&sound[..18], "\"fc\" (InnerProduct) wants 4 bytes for its bias [1] at byte 16, but only 2 are left"),
        (&[&sound[..], &[0; 4]].concat(), "it has 24 bytes, but the graph reads 20, ending with layer \"fc\""),
        (&floats(&[0.5; 5]), "layer \"fc\" (InnerProduct) found no usual tag at byte 0"),
        (LFS_POINTER.as_bytes(), "Git LFS pointer"),
        (&[], "the file is empty"),
    ] {
        let folder = pair(PARAM, bin);
        assert_complains(folder.root(), words);
        assert!(open(folder.root()).tensors.iter().all(|tensor| tensor.read().is_err()));
    }
    assert_complains(Scratch::new().write("net.bin", bin(0x0130_6b47, &[0; 8])), "add net.param");
}

#[test]
fn a_broken_graph_names_the_layer() {
    for (from, to, words) in [
        ("3 3", "4 3", "counts 4 layers, but it has 3, ending with layer \"flat\""),
        ("3 3", "0 3", "counts 0 layers, but it has 3"),
        ("3 3", "3 2", "counts 2 blobs, but the layers make 3, and layer \"flat\""),
        ("1 1 x y", "1 1 z y", "\"fc\" (InnerProduct) reads the blob \"z\" before layer \"flat\" (Reshape) makes it"),
        ("1 1 x y", "1 1 w y", "the blob \"w\", which no layer makes"),
        ("y z", "y x", "makes the blob \"x\", which layer \"in\""),
        ("1 1 x y", "2 1 x y", "line 4, layer \"fc\" (InnerProduct): it counts 2 bottoms and 1 tops, but names 2"),
        ("0=1 1=1", "0=2 1=1", "counts 3 weights, which is not a multiple of 2"),
        ("0=1 1=1", "0=-1 1=1", "parameter 0 is -1, and must be 1 or more"),
        ("=1,0.00001", "=2,0.5", "parameter 10 counts 2 items, but has 1"),
        ("9=2", "9=2x", "\"2x\", which is not a 32-bit whole number"),
        ("9=2", "40=2", "there is no parameter 40"),
    ] {
        assert_says(Graph::parse(&PARAM.replacen(from, to, 1)).unwrap_err(), words);
    }
    assert!(Graph::parse(&PARAM.replace("3 3", "3 9")).is_ok());
}

#[test]
fn layers_past_the_count_are_left_out_with_or_without_their_weights() {
    let (param, sound) = (format!("{PARAM}Bias late 1 1 z w 0=1\n"), bin(0, &floats(&[1.0; 3])));
    for bin in [sound.clone(), [sound, floats(&[2.0])].concat()] {
        let checkpoint = open(pair(&param, &bin).root());
        assert_eq!((checkpoint.graph.unwrap().outputs(), &checkpoint.problems[..]), (vec!["z"], &[][..]));
        assert_says(&checkpoint.notes[0], "from layer \"late\" (Bias) on are left out");
    }
}

#[test]
fn names_need_not_be_utf8() {
    let graph = b"7767517\n2 2\nInput \xca\xe4\xa0 0 1 caf\xe9\nNoop n 1 1 caf\xe9 caf\xe8\n";
    let graph = open(Scratch::new().write("net.param", graph)).graph.unwrap();
    assert_eq!((&*graph.layers[0].tops[0], graph.outputs()), ("caf%E9", vec!["caf%E8"]));
}
