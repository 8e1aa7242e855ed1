from normalize_ckpt.compute.limits import cgroup_quotas


def test_cgroup_quotas_of_both_versions(tmp_path):
    files = {
        "own": "0::/pod/job\n3:cpu,cpuacct:/old\n4:memory:/old\n",
        "pod/job/cpu.max": "max 100000\n",
        "pod/cpu.max": "250000 100000\n",
        "cpu,cpuacct/old/cpu.cfs_quota_us": "50000\n",
        "cpu,cpuacct/old/cpu.cfs_period_us": "100000\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_quotas(tmp_path, tmp_path / "own")) == [2.5, 0.5]
