def test_fixture_marker_factory_and_logs(pytester):
    pytester.makepyfile(
        """
        import pytest

        @pytest.fixture(scope="module")
        def shared(tf_cluster_factory):
            with tf_cluster_factory({"ps": 1}) as cluster:
                yield cluster

        def test_default(tf_cluster, shared):
            assert list(tf_cluster.tasks) == ["worker:0", "worker:1"]
            assert shared.connect().tensor(1, "ps:0").numpy() == 1

        @pytest.mark.tf_cluster({"worker": 2, "ps": 1}, network="proxied")
        def test_fails(tf_cluster):
            tf_cluster.partition("client:0", "ps:0")
            tf_cluster.connect().tensor(1, "ps:0")

        def test_own_cluster_ends_with_the_test(tf_cluster_factory, request):
            made = []
            request.addfinalizer(lambda: made[0].state.stopped or pytest.fail("still running"))
            made.append(tf_cluster_factory())

        @pytest.mark.tf_cluster({"worker": {"tasks": 1, "env": {"PYTHONHOME": "/nowhere"}}})
        def test_cannot_start(tf_cluster):
            pass
        """
    )
    result = pytester.runpytest_subprocess("--strict-markers", "-n", "2", timeout=100)
    result.assert_outcomes(passed=2, failed=1, errors=1)
    result.stdout.fnmatch_lines(["*tfcluster ps:0 (running, pid *", "in force: partition *", "*serving ps:0*"])


def test_unrelated_run_loads_nothing(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_it():
            assert [name for name in sys.modules if name.startswith(("cluster", "tensorflow"))] == []
            assert "libtensorflow" not in open("/proc/self/maps").read()
        """
    )
    pytester.runpytest_subprocess(timeout=100).assert_outcomes(passed=1)


def test_project_may_have_its_own_cluster_module(pytester):
    pytester.makepyfile(
        cluster="def kmeans(): return 3",
        test_own="""
        from cluster import kmeans

        def test_own_module():
            assert kmeans() == 3

        def test_fixture(tf_cluster):
            pass
        """,
    )
    result = pytester.runpytest_subprocess(timeout=100)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*cluster.py hides tfcluster's package*"])
