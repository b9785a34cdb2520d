//! A loaded model needs none of its files. Cutting a file that is still mapped would end this process.

use std::fs;
use std::path::Path;

use relume::{Checkpoint, LoadOptions, OpenOptions, Tensor};
use tempfile::TempDir;

use crate::support::*;

fn each_file(folder: &Path, visit: &mut impl FnMut(&Path)) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() { each_file(&path, visit) } else { visit(&path) }
    }
}

/// What `load` gives for a copy of a fixture, after each file of that copy has been cut to nothing.
fn outliving<T>(name: &str, load: impl Fn(&Checkpoint) -> T) -> [T; 2] {
    let (original, copy) = (fixture(name).join("model"), TempDir::new().unwrap());
    each_file(&original, &mut |file| {
        let to = copy.path().join(file.strip_prefix(&original).unwrap());
        fs::create_dir_all(to.parent().unwrap()).and_then(|()| fs::write(to, fs::read(file)?)).unwrap();
    });
    let loaded = [copy.path(), &original].map(|path| load(&Checkpoint::open(path, &OpenOptions::default()).unwrap()));
    each_file(copy.path(), &mut |file| fs::write(file, "").unwrap());
    loaded
}

#[test]
fn a_language_model_outlives_its_files() {
    for (name, exact) in FAMILIES.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let mut loading = LoadOptions::default();
        loading.exact = exact;
        let models = outliving(name, |checkpoint| checkpoint.load(&loading).unwrap());
        let [cut, whole] = models.map(|model| model.generate(&made_up(1, 6), &options(4, |_| {})).unwrap().tokens);
        assert_eq!(cut, whole, "{name}");
    }
}

#[test]
fn a_graph_outlives_its_files() {
    let graphs = outliving("ncnn-pnnx-unet", |checkpoint| checkpoint.load_graph(&LoadOptions::default()).unwrap());
    let picture = Tensor::from_f32(&[3, 16, 16], vec![0.5; 768]).unwrap();
    let [cut, whole] = graphs.map(|graph| graph.forward(&[("in0", picture.clone())]).unwrap()[0].1.to_f32());
    assert_eq!(cut, whole);
}

#[test]
fn a_policy_outlives_its_files() {
    let name = "octo-15-wrist-goal-padded";
    let given = Checkpoint::open(fixture(name).join("inputs.safetensors"), &OpenOptions::default()).unwrap();
    let listed = given.tensors();
    let inputs: Vec<_> = listed.iter().map(|tensor| (&*tensor.name, given.read(&tensor.name).unwrap())).collect();
    let policies = outliving(name, |checkpoint| checkpoint.load_policy(&LoadOptions::default()).unwrap());
    let [cut, whole] = policies.map(|policy| policy.forward(&inputs, Some("bridge_dataset")).unwrap()[1].1.to_f32());
    assert_eq!(cut, whole);
}

#[test]
fn a_training_run_outlives_its_source() {
    let (folder, mut options) = (TempDir::new().unwrap(), relume::TrainOptions::default());
    options.steps = 1.try_into().ok();
    let (batch, runs) = (fixture("t5-train-v11/batch.safetensors"), std::cell::Cell::new(0));
    let trainings = outliving("t5-train-v11", |checkpoint| {
        checkpoint.train(&batch, folder.path().join(runs.replace(1).to_string()), &options).unwrap()
    });
    let [cut, whole] = trainings.map(|mut training| training.step().unwrap().unwrap().loss);
    assert_eq!(cut, whole);
}
