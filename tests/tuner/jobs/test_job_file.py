"""Reading a job, and holding it against its kernels. Nothing here starts a worker."""

import pytest
import toys
from programs import write

import veritune as vt
from veritune.tuner.jobs.job_file import read_job
from veritune.tuner.jobs.plan import plan


def typed(n: int, dtype, device, op="neg"):
    raise AssertionError("planning runs nothing")


KERNELS = {
    "sum": toys.contest(toys.row_sum, name="sum"),
    "neg": toys.contest(toys.row_sum, name="neg", inputs=typed, shape=None),
    "real": toys.contest(toys.row_sum, name="real", inputs=None, buckets=None),
}
JOB = """
    db = "tuned.db"
    dtype = ["bf16", "torch.float16"]
    trials = 8
    seconds = 60

    [[kernels]]
    kernel = "sum"
    sizes = { cols = 64 }
    shapes = [{ rows = [1, 2.0], dtype = "fp32" }, "more/shapes.csv"]
    seconds = 5

    [[kernels]]
    kernel = "my/kernels.py:neg"
    shapes = [{ N = "2^10" }, { n = 1024, op = "neg" }]
    dtype = "bf16"
    exhaustive = true
"""


def load(address):
    return KERNELS[address.rpartition(":")[2]]


def workloads(task):
    return [(*each.sizes.values(), each.dtype) for each in task.workloads]


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "jobs/more/shapes.csv", "cols,rows,dtype\n,4,\n32,8,int8\n64,1,float\n")
    return lambda text=JOB: write(tmp_path / "jobs/job.toml", text).relative_to(tmp_path)


def test_a_table_takes_what_it_lacks_from_the_top_and_a_shape_from_its_table(job):
    request = read_job(job())
    summed, negated = plan(request, load)
    assert workloads(summed) == [
        (1, 64, "float32"),
        (2, 64, "float32"),
        (4, 64, "bfloat16"),
        (4, 64, "float16"),
        (8, 32, "int8"),
    ]
    assert workloads(negated) == [(1024, "bfloat16")]
    assert (summed.options, negated.options) == ({"trials": 8, "seconds": 5}, {"exhaustive": True})
    assert request.seconds == 60


def test_flags_replace_a_setting_wherever_the_file_has_it(job):
    request = read_job(job(), {"trials": 3, "seconds": 9, "dtype": ["float64"], "db": "mine.db"})
    summed, negated = plan(request, load)
    assert (summed.options, negated.options) == ({"trials": 3}, {"trials": 3})
    assert (request.seconds, request.db) == (9, "mine.db")
    assert [each[-1] for each in workloads(summed)] == ["float32", "float32", "float64", "int8"]
    assert workloads(negated) == [(1024, "float64")]


def test_one_kernel_of_a_job_can_be_chosen(job):
    assert [part.address for part in read_job(job(), only="neg").parts] == ["jobs/my/kernels.py:neg"]
    with pytest.raises(vt.InputError, match=r'has no kernel "max"\. Its kernels are sum and neg'):
        read_job(job(), only="max")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("tuned.db", "jobs/tuned.db"),
        ("sqlite:///tuned.db", "jobs/tuned.db"),
        ("/data/tuned.db", "/data/tuned.db"),
        ("sqlite:////data/tuned.db", "/data/tuned.db"),
        ("redis://127.0.0.1:6379", "redis://127.0.0.1:6379"),
    ],
)
def test_a_relative_database_lies_beside_the_job_file(job, written, meant):
    assert read_job(job(JOB.replace("tuned.db", written))).db == meant


def test_a_job_saved_on_windows_reads_the_same(job):
    path = job('kernel = "sum"\nsizes = { rows = [1, 2], cols = 3 }\n')
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert workloads(*plan(read_job(path), load)) == [(1, 3, None), (2, 3, None)]


MISTAKES = [
    ("trials = 8", "trails = 8", 'trails: there is no such key. Did you mean "trials"?'),
    ("trials = 8", 'trials = "8"', "trials: it must be a whole number, not '8'."),
    (
        "trials = 8",
        "trials = 0\ncache = 1",
        "trials: trials must be a positive whole number, not 0. cache: it",
    ),
    ("seconds = 5", "seconds = nan", "kernels[0].seconds: seconds must be a positive number"),
    ("seconds = 5", 'db = "x.db"', "kernels[0].db: db is set for the whole job"),
    ("exhaustive = true", "exhaustive = true\ntrials = 2", "kernels[1]: exhaustive tries every config"),
    ("torch.float16", "flaot16", 'dtype[1]: There is no dtype "flaot16"'),
    ('"fp32"', '"fp33"', 'kernels[0].shapes[0].dtype: There is no dtype "fp33"'),
    ("tuned.db", "localhost:6379", 'db: "localhost:6379" is not a database'),
    ('kernel = "sum"', "", "kernels[0] names no kernel"),
    ('kernel = "sum"', 'name = "sum"', 'kernels[0].name: there is no such key. Did you mean "kernel"?'),
    ('"sum"', '"real"', "kernels[0].kernel: real declares no `inputs`"),
    ("[[kernels]]", "[[kernel]]", "kernel: it must be one kernel's name"),
    ("shapes = [{ N", "# [{ N", "kernels[1] has no shapes"),
    ('{ N = "2^10" }', "[4, 4]", "kernels[1].shapes[0]: it is a list. Give a table of sizes"),
    ("n = 1024", "m = 1024", 'kernels[1].shapes[1].m: neg has no size "m". Its sizes are n and op.'),
    ("n = 1024", "n = 1, N = 2", 'kernels[1].shapes[1].N: The size "n" is given twice'),
    ("n = 1024", "n = 10.5", "kernels[1].shapes[1].n: n is 10.5. It must be a whole number"),
    ("n = 1024", "n = []", "kernels[1].shapes[1].n: it is empty"),
    ("n = 1024", "n = [[1]]", "kernels[1].shapes[1].n: n is a list"),
    ("n = 1024, ", "", "kernels[1].shapes[1]: neg needs a value for n"),
    ("cols = 64", "col = 64", 'kernels[0].sizes.col: sum has no size "col"'),
    ("more/shapes", "less/shapes", "kernels[0].shapes: Cannot read jobs/less/shapes.csv"),
    ("rows = [1, 2.0]", f"rows = {[*range(999)]}, cols = {[*range(999)]}", "at most 10000 workloads"),
    ("exhaustive = true", "shapes2 = [{ n = ", "is not valid TOML"),
    ("trials = 8", "trials = " + "[" * 5000, "nested too deeply"),
    ("trials = 8", "a." * 100_000 + "a = 8", "nested too deeply"),
    ("trials = 8", "#" * (1 << 20), "more than 1 MB"),
]


@pytest.mark.parametrize(("right", "wrong", "message"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_a_mistake_is_refused_with_its_field(job, right, wrong, message):
    with pytest.raises(vt.InputError, match=r"^jobs/job\.toml") as refusal:
        plan(read_job(job(JOB.replace(right, wrong))), load)
    assert message in str(refusal.value)
