"""The memory and processor time that Retoma's processes use."""


def _processes(target):
    import psutil  # The peers' virtualenv lacks it.

    pids = {"server": target.pids["server1"], "worker": target.pids["worker"]}
    return {name: psutil.Process(pid) for name, pid in pids.items()}


def resident_mb(target):
    return {name: each.memory_info().rss / 1e6 for name, each in _processes(target).items()}


def cpu_seconds(target):
    return {name: sum(each.cpu_times()[:2]) for name, each in _processes(target).items()}
