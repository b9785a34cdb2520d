//! A robot policy's routes: openpi's WebSocket on any path, and `POST /act`.

pub mod act;
mod array;
mod fields;
mod openpi;
pub mod query;
mod robots;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::routing::{get, post};
use relume::{Actions, Policy};
use serde_json::{Value, json};

use self::query::{Keys, Query};
use self::robots::Robots;
use crate::PolicyOptions;
use crate::failure::Result;
use crate::listen::Connection;
use crate::shared::{Permit, Shared};

struct PolicyState {
    shared: Arc<Shared>,
    policy: Policy,
    options: PolicyOptions,
    keys: Keys,
    /// What the policy takes and gives, and under which keys.
    description: Value,
    robots: Robots,
}

/// Also returns what `/v1/models` says of the policy.
pub fn routes(shared: Arc<Shared>, policy: Policy, options: PolicyOptions) -> io::Result<(Router, Value)> {
    let interface = policy.interface();
    options.cameras.iter().try_for_each(|(camera, _)| interface.camera(camera).map(drop)).map_err(io::Error::other)?;
    if let Some(dataset) = options.episode.dataset.as_ref().filter(|dataset| !interface.datasets.contains(dataset)) {
        let names = if interface.datasets.is_empty() { "none by name".into() } else { interface.datasets.join(", ") };
        return Err(io::Error::other(format!("the policy has no dataset {dataset:?}; it has {names}")));
    }
    if options.episode.ensemble.is_some_and(|decay| !decay.is_finite()) {
        return Err(io::Error::other("the ensemble's decay must be a finite number"));
    }
    let cameras = interface.cameras.iter().map(|camera| (&*camera.name, camera.is_depth));
    let parts = interface.proprio_parts.iter().map(|part| (part.name.clone(), part.length)).collect();
    let own = interface.cameras.iter().filter_map(|camera| Some((camera.name.clone(), camera.key.clone()?)));
    // The user's keys come first, and so win.
    let given = Vec::from_iter(options.cameras.iter().cloned().chain(own));
    let keys = Keys::new(cameras, parts, &given).ignoring(&interface.ignored_keys);
    let description = json!({ "policy": interface, "keys": keys, "dataset": options.episode.dataset });
    let robots = Robots::new(options.history);
    let state = PolicyState { shared, policy, options, keys, description: description.clone(), robots };
    let router = Router::new()
        .route("/", get(openpi::connect))
        .route("/act", post(act::act))
        .route("/reset", post(act::reset))
        .fallback(openpi::connect);
    Ok((router.with_state(Arc::new(state)), description))
}

impl PolicyState {
    /// Returns the actions, and the time that the model took. While the robot moves, its next step is prepared.
    async fn act(
        self: &Arc<Self>,
        permit: Permit,
        from: &Arc<Connection>,
        query: Query,
    ) -> Result<(Actions, Duration)> {
        let robot = self.robots.find(from, query.episode.as_deref(), query.reset)?;
        let (state, mut robot) = (self.clone(), robot.lock_owned().await);
        let act = move || {
            let start = Instant::now();
            Ok((robot.act(&state.policy, &state.options, query)?, start.elapsed(), robot))
        };
        let (actions, time, mut robot) = self.shared.exclusively(permit.since, act).await?;
        self.shared.metrics.action.observe(permit.since.elapsed().as_secs_f64());
        self.shared.if_idle(move || robot.prepare());
        Ok((actions, time))
    }
}
