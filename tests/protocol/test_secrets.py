import subprocess

import pytest

from progdiff.protocol.digests import variable_digest
from progdiff.protocol.secrets import Secrets


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("--hf_token abc", "--hf_token $HF_TOKEN"),
        ("--wandb-api-key=abcdefg", "--wandb-api-key=$WANDB_API_KEY"),
        ("-o Global.password=abcdefg", "-o Global.password=$GLOBAL_PASSWORD"),
        ("--data s3://me:abcdefg@host/x", "--data s3://me:$SECRET@host/x"),
        ("--url https://host/x?a=1&token=abcdefg", "--url https://host/x?a=1&token=$TOKEN"),
        ("--hub hf_" + "a" * 30, "--hub $SECRET"),
        ('--extra {"apiKey":"abcdefg"}', '--extra {"apiKey":"$APIKEY"}'),
    ],
)
def test_a_secret_becomes_a_variable(given, stored):
    assert " ".join(Secrets(given.split(), {}).in_words(given.split())) == stored


@pytest.mark.parametrize(
    "given",
    [
        "--tokenizer_name bert-base",
        "--max_tokens 409600",
        "--eos_token </s>",
        "--use_auth_token true",
        "--token_file a.txt",
    ],
)
def test_what_only_sounds_like_one_stays(given):
    assert Secrets(given.split(), {"PWD": "/home/someone"}).in_words(given.split()) == given.split()


def test_the_command_runs_again_once_the_variable_is_set():
    words = ["a b", "--token=it's $ecret", ""]
    command = f"printf '[%s]' {Secrets(words, {}).as_command(words)}"
    assert "ecret" not in command
    assert (
        subprocess.check_output(["/bin/sh", "-c", command], env={"TOKEN": "it's $ecret"})
        == b"[a b][--token=it's $ecret][]"
    )


def test_digests_of_one_value_differ_between_job_folders():
    assert variable_digest("PIN", "1234", "one salt") != variable_digest("PIN", "1234", "another")
