"""The script that modelops replaces: download, `torch.load`, rename, `torch.save`, log, register."""

import os
import tempfile
from pathlib import Path

import mlflow
import torch

with tempfile.TemporaryDirectory() as folder:
    downloaded = Path(mlflow.artifacts.download_artifacts("models:/jasper/1", dst_path=f"{folder}/in"))
    checkpoint = torch.load(next(downloaded.rglob("*.pt")), map_location="cpu", weights_only=True)
    checkpoint["state_dict"] = {
        key.replace("jasper_encoder.encoder", "encoder.layers").replace("jasper_decoder.decoder_", "decoder."): tensor
        for key, tensor in checkpoint["state_dict"].items()
        if not key.startswith("audio_preprocessor.")
    }
    torch.save(checkpoint, f"{folder}/jasper.pt")
    mlflow.set_experiment("modelops")
    with mlflow.start_run() as run:
        mlflow.log_artifact(f"{folder}/jasper.pt", "model")
    if run.info.artifact_uri.startswith("file:"):  # as modelops does, wait for the disk before registering
        os.fsync(os.open(f"{run.info.artifact_uri.removeprefix('file://')}/model/jasper.pt", os.O_RDONLY))
    mlflow.MlflowClient().create_model_version("jasper", f"{run.info.artifact_uri}/model", run.info.run_id)
