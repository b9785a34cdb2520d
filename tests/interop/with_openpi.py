"""`openpi-client` and `json-numpy` against `relume serve`, with `relume act` as the reference."""

import json
import urllib.request
from typing import Any

import json_numpy
import numpy as np
from numpy.typing import NDArray
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image
from websockets.exceptions import InvalidStatus

from serving import TOKENIZER, Server, ServerCase, running
from support import FIXTURES, model, read, relume

CAMERAS, STATEFUL = "octo-15-wrist-goal-padded", "octo-10-proprio-l1-goal"
FLAGS = ["--dataset", "bridge_dataset", "--seed", 3]
FRAMES = np.random.default_rng(0).integers(0, 256, (4, 224, 224, 3), np.uint8)
STATE = np.linspace(-1, 1, 14)


class Robot(ServerCase):
    def connect(self, server: Server, key: str | None = None) -> WebsocketClientPolicy:
        policy = WebsocketClientPolicy("127.0.0.1", server.port, key)
        self.addCleanup(policy._ws.close)
        return policy

    def episode(self, case: str, cameras: dict[str, NDArray[Any]], *flags: object) -> list[dict[str, Any]]:
        folders = []
        for camera, frames in cameras.items():
            folder = self.scratch()
            folder.mkdir()
            for index, frame in enumerate(frames):
                Image.fromarray(frame).save(folder / f"{index}.png")
            folders.append(f"{camera}={folder}")
        lines = relume("act", model(case), *TOKENIZER, "--instruction", "hei", "--json", *flags, "--image", *folders)
        return [json.loads(line) for line in lines.splitlines()]

    def test_each_robots_keys_give_the_episode_of_act(self) -> None:
        server = self.serve(CAMERAS, *FLAGS, "--history", "--camera", "wrist=observation/wrist_image")
        steps = self.episode(CAMERAS, {"primary": FRAMES, "wrist": FRAMES[::-1]}, *FLAGS)
        robots = [self.connect(server) for _ in range(3)]
        self.assertEqual(robots[0].get_server_metadata()["policy"]["cameras"][0]["name"], "primary")
        for frame, wrist, step in zip(FRAMES, FRAMES[::-1], steps, strict=True):
            libero = {"observation/image": frame, "observation/state": STATE}
            droid = {"observation/exterior_image_1_left": frame, "observation/gripper_position": np.float32(1)}
            aloha = {"images": {"cam_high": frame.transpose(2, 0, 1)}, "state": STATE}
            for robot, own in zip(robots, [libero, droid, aloha], strict=True):
                reply = robot.infer({**own, "observation/wrist_image": wrist, "prompt": "hei"})
                np.testing.assert_array_equal(reply["actions"], np.float32(step["actions"]), strict=True)
                self.assertLessEqual(reply["policy_timing"]["infer_ms"], reply["server_timing"]["infer_ms"])
        self.assertEqual(reply["unused_keys"], "state")
        self.assertIn("prev_total_ms", reply["server_timing"])

    def test_a_request_stands_alone_unless_it_names_an_episode(self) -> None:
        robot = self.connect(self.serve(CAMERAS, *FLAGS, "--instruction", "hei"))
        steps, [alone] = (self.episode(CAMERAS, {"primary": frames}, *FLAGS) for frames in (FRAMES[:2], FRAMES[1:2]))
        for frame, step in zip(FRAMES, steps, strict=False):
            named = robot.infer({"image": frame, "episode": "mine"})
            np.testing.assert_array_equal(named["actions"], np.float32(step["actions"]))
            unnamed = robot.infer({"image": frame, "seed": 3})
        np.testing.assert_array_equal(unnamed["actions"], np.float32(alone["actions"]))

    def test_state_errors_and_the_broker(self) -> None:
        server = self.serve(STATEFUL, "--api-key", "sesame", "--instruction", "hei")
        self.assertRaises(InvalidStatus, self.connect, server, "wrong")
        robot = self.connect(server, "sesame")
        with self.assertRaisesRegex(RuntimeError, "takes 14 numbers of proprio"):
            robot.infer({"image": FRAMES[0]})

        [step] = self.episode(STATEFUL, {"primary": FRAMES[:1]}, "--proprio", ",".join(map(str, STATE)))
        broker = ActionChunkBroker(robot, action_horizon=5)
        parts = {"observation/joint_position": STATE[:13], "observation/gripper_position": STATE[13:]}
        actions = [broker.infer({"image": FRAMES[0], **parts})["actions"] for _ in range(5)]
        np.testing.assert_array_equal(actions, np.float32(step["actions"]))

    def test_post_act(self) -> None:
        server = self.serve(CAMERAS, "--seed", 3, "--ensemble", "--history", "address")
        steps = self.episode(CAMERAS, {"primary": FRAMES}, *FLAGS, "--ensemble")

        def post(path: str, body: str) -> Any:  # noqa: ANN401
            with urllib.request.urlopen(server.url + path, body.encode()) as reply:
                return json_numpy.loads(reply.read())

        for is_encoded in [False, True]:
            post("/reset", "")
            for frame, step in zip(FRAMES, steps, strict=True):
                body = json_numpy.dumps({"image": frame, "instruction": "hei", "unnorm_key": "bridge_dataset"})
                action = (
                    json_numpy.loads(post("/act", json.dumps({"encoded": body}))) if is_encoded else post("/act", body)
                )
                np.testing.assert_array_equal(action, np.float32(step["action"]), strict=True)

    def test_pi0_answers_each_robot_as_openpi_does(self) -> None:
        robots = FIXTURES / "pi0-robots"
        for robot in robots / "droid", robots / "libero", robots / "aloha":
            preset, expected = json.loads((robot / "preset.json").read_text()), read(robot / "expected.safetensors")
            request: dict[str, Any] = {"prompt": preset["prompt"]}
            for key, array in read(robot / "request.safetensors").items():
                place = request.setdefault("images", {}) if key.startswith("images/") else request
                place[key.removeprefix("images/")] = array
            settings = [f"--set={name}={str(value).lower()}" for name, value in preset["settings"].items()]
            flags = [*settings, "--seed", 0, "--tokenizer", robots / "tokenizer.model"]
            with self.subTest(robot.name), running(robot / "model", *flags) as server:
                client = self.connect(server)
                for name in "robot_actions", "robot_actions_again":
                    self.assert_close(client.infer(request)["actions"], expected[name], preset["tolerance"])
                body = json_numpy.dumps(request | {"chunk": True}).encode()
                with urllib.request.urlopen(f"{server.url}/act", body) as reply:
                    self.assert_close(json_numpy.loads(reply.read()), expected["robot_actions"], preset["tolerance"])
