import pytest

from psserver import ClusterSpec, PSError
from psserver.config import commands
from psserver.config.flags import JobFlags
from psserver.config.spec import Address
from psserver.errors import InputError
from tests.daemons import assert_one_line, capped

PLAIN = '{"ps": ["127.0.0.1:9090"], "worker": ["127.0.0.1:9091"]}'


def load(tmp_path, content):
    path = tmp_path / "spec"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return ClusterSpec.load(path)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        '{"ps": [{"IP": "127.0.0.1", "Port": 9090}], "cn": [{"IP": "127.0.0.1", "Port": 9091}]}',
        '{"PS": {"ip": " 127.0.0.1", "PORT": "9090"}, "Workers": [{"host": "127.0.0.1", "port": 9091.0}]}',
        '{\r\n\t"ps": ["127.0.0.1:9090",],\r\n\t"worker": ["127.0.0.1:9091"],\r\n}',
        "# ours\nps:\n  - 127.0.0.1:9090\nworker: [127.0.0.1:9091]\njob:\n",
        "// ours\n" + PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
    ],
)
def test_forms_of_a_spec_mean_the_same(tmp_path, content):
    assert load(tmp_path, content) == ClusterSpec((Address("127.0.0.1", 9090),), (Address("127.0.0.1", 9091),))


@pytest.mark.parametrize(("text", "host"), [("node-1.lan:80", "node-1.lan"), ("[::1]:80", "::1")])
def test_an_address_is_a_spec(text, host):
    (address,) = ClusterSpec.load(text).ps
    assert (address, str(address)) == ((host, 80), text)


def test_job_section_is_read_like_flags_with_paths_beside_the_spec(tmp_path):
    job = "job:\n  Batch-Size: 010.0\n  prefetch: ' off'\n  learning_rate: 1e-3\n  blocking: yes\n  data: mine\n"
    expected = JobFlags(batch_size=10, prefetch="off", learning_rate=0.001, blocking=True, data=str(tmp_path / "mine"))
    assert load(tmp_path, "ps: [a:1]\nworker: [b]\n" + job).job == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "names no ps"),
        ('{"ps": []}', "names no ps"),
        ("[1, 2]", "must be a mapping"),
        ('{"ps": ["a:1"', "line 1"),
        ('{"ps": ["a"]}', "ps 0: a has no port"),
        ('{"ps": ["a:99999"]}', "1 to 65535"),
        ('{"ps": ["a:0"]}', "1 to 65535"),
        ('{"ps": ["::1:80"]}', "[::1]:9090"),
        ('{"ps": ["300.0.0.1:80"]}', "not a host name"),
        ('{"ps": [{"Port": 1}]}', "not a host name"),
        ('{"ps": [{"IP": "a", "Prot": 1}]}', "did you mean 'port'"),
        ('{"ps": ["a:1"], "wroker": []}', "did you mean 'worker'"),
        ('{"ps": ["a:1"], "ps": ["b:1"]}', "'ps' twice"),
        ('{"ps": ["a:1", "a:1"]}', "a:1 twice"),
        ('{"ps": ["a:1"], "job": {"epoch": 3}}', "did you mean 'epochs'"),
        ('{"ps": ["a:1"], "job": {"epochs": 2.5}}', "epochs: '2.5' is not a whole number"),
        ('{"ps": ["a:1"], "job": {"learning_rate": NaN}}', "not a number"),
        ('{"ps": ["a:1"], "job": {"codec": "zip"}}', "not one of auto, raw"),
        ("ps: [a:1]\ntoken_file:\n", "token_file is empty; name a file, or remove the key"),
        ("ps: [a:1]\ntls_ca: # later\n", "tls_ca is empty"),
        ('{"ps": ["a:1"], "token_file": " "}', "token_file is empty"),
        ('{"ps": ["a:1"], "tls_ca": null}', "tls_ca is empty"),
        ('{"ps": ["a:1"], "token_file": ["a", "b"]}', "token_file is not one file's name"),
        (b"ps: [a:1]\n# caf\xe9", "line 2 is not UTF-8"),
        (b"\x00\x01", "neither JSON nor YAML"),
    ],
)
def test_bad_spec_names_its_fault(tmp_path, content, cause):
    with pytest.raises(PSError) as error:
        load(tmp_path, content)
    assert cause in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("flag", ["--token-file", "--tls-ca"])
def test_empty_flag_does_not_turn_a_guard_off(capsys, flag):
    commands.add_spec_flags(parser := commands.Parser())
    with pytest.raises(SystemExit):
        parser.parse_args([flag, ""])
    assert f"{flag}: it is empty; name a file" in capsys.readouterr().err


def test_spec_pasted_with_no_break_spaces_means_the_same(tmp_path):
    text = "ps:\n  - a:1\njob:\n  epochs: 3\n"
    assert load(tmp_path, text.replace(" ", "\xa0")) == load(tmp_path, text)


def test_missing_file_is_named():
    with pytest.raises(PSError, match=r"cluster.json: no such file"):
        ClusterSpec.load("cluster.json")


ALIASES = "a: &a0 [x, x]\n" + "".join(f"a{n}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (ALIASES + "ps: [*a60]", (), "once its aliases are expanded"),
        ("ps: &loop [*loop]", (), "once its aliases are expanded"),
        ("", ("--cluster-spec=/dev/zero",), "it has over 1,048,576 bytes"),
        ("ps: [127.0.0.1:1]", ("--token-file=/dev/zero",), "it has over 4,096 bytes"),
    ],
    ids=["aliases", "circle", "endless spec", "endless token"],
)
def test_spec_without_end_is_refused_within_a_cap(tmp_path, text, flags, cause):
    (tmp_path / "spec.yaml").write_text(text)
    assert_one_line(capped("psctl", "status", "--cluster-spec", tmp_path / "spec.yaml", *flags), 2, cause)


def test_model_in_another_case_is_the_same_and_an_empty_one_is_named(tmp_path, caplog):
    def model(text):
        (tmp_path / "spec.yaml").write_text(f"ps: [a:1]\njob:\n  model: {text}\n")
        return ClusterSpec.load(tmp_path / "spec.yaml").job.model

    assert [model(text) for text in ("MLP", "None", "")] == ["mlp", "none", None]
    assert caplog.messages == ["warning: model is left empty, so it has its default"]
    with pytest.raises(InputError, match="model: it is empty"):
        model('""')
