import json
import shlex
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
        "--weights_key state_dict --decay_key weight --key input_ids --metric_key eval/accuracy",
        "--bos_token <|im_start|> --cls_token [CLS] --image_token <image> --tokens_per_batch 4096000",
        "--revision 3f5a9c1e7b2d4f6a8c0e1b3d5f7a9c2e4b6d8f0a --pass fuse_bn --use_auth false",
        "--keypoint_file data/key.json --sign_loss 0.5 --bypass residual -o Global.checkpoints=out/best",
    ],
)
def test_what_only_sounds_like_one_stays(given):
    assert Secrets(given.split(), {"PWD": "/home/someone"}).in_words(given.split()) == given.split()


TOKEN = "q7Zk29xLm4Tb81Vw"


@pytest.mark.parametrize(
    "form",
    [
        *("--password {}", "--db-pass={}", "--accesstoken {}", "--wandb_key {}", "--key {}", "Train.hub.token {}"),
        *("--header 'Authorization: Bearer {}'", "-H 'X-Api-Key: {}'", "--user me:{}", "--extra 'api_key: {}'"),
        *("--url https://host/x?sig={}", "--url 'https://host/x?X-Amz-Signature={}&a=1'", "--db redis://:{}@host"),
        *("--notify https://hooks.slack.com/services/T01/B02/{}", "--jwt eyJhbGciOiJIUzI1.eyJzdWIiOiIx.{}"),
        *("PGPASSWORD={}", "MYSQL_PWD={}", "HFTOKEN={}", "API_KEY_PROD={}", "TOKEN_2={}", "SSHPASS={}"),
        *("STORAGE='AccountName=a;AccountKey={}==;x=1'", "ANYTHING={0}{0}", "DB_PASSWORD='a\\b\"é{}'"),
        "DEPLOY='-----BEGIN PRIVATE KEY-----\n{0}\n{0}\n-----END PRIVATE KEY-----'",
    ],
)
def test_no_form_of_a_secret_stays_in_what_a_script_prints(form):
    words = shlex.split(form.format(TOKEN))
    variables = dict([words.pop().split("=", 1)]) if form[:2].isupper() and form[0] != "-" else {}
    secrets = Secrets(words, variables)
    assert TOKEN not in secrets.in_text(f"{words} {list(variables.values())} {json.dumps(variables)}")
    assert TOKEN not in secrets.as_command(words)


def test_a_short_password_is_masked_beside_its_name_only():
    secrets = Secrets(["--password", "1234"], {"PGPASSWORD": "ab1"})
    printed = "['--password', '1234'] {'PGPASSWORD': 'ab1'} loss 0.1234"
    assert secrets.in_text(printed) == "['--password', '***'] {'PGPASSWORD': '***'} loss 0.1234"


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


def test_a_coloured_log_loses_its_secrets_and_nothing_else():
    def log(key, password):
        settings = {"wandb_api_key": "None", "label_names": "None", "hub_token": key, "db_password": password}
        lines = [f"\x1b[35m[DEBUG]\x1b[0m - {name:<20}: {value}\x1b[0m" for name, value in settings.items()]
        lines += [f"\x1b[1mpassword\x1b[0m=\x1b[32m{password}\x1b[0m", f"signing in with {key}", "steps: 1234"]
        return "\n".join([*lines, f"postgres://me:{password}@db", f"machine db login me password {password}"])

    assert Secrets([], {}).in_text(log("a8Kq20xLm4", "1234")) == log("***", "***")


def test_an_errors_message_is_no_value_of_its_name():
    said = "KeyError: 'linear_0.w_0@GRAD'; InvalidPasswordError: wrong; AuthError: api_key={}"
    assert Secrets([], {}).in_text(said.format(TOKEN)) == said.format("***")
