from psserver.limits import MIB
from psserver.tensors import heap


def test_heap_is_trimmed_when_it_has_grown_by_a_tenth_and_not_again_for_memory_that_is_in_use(monkeypatch):
    process, trimmed_at = {}, []

    def trim(_):
        trimmed_at.append(process["resident"])
        process["resident"] = process["used"]

    monkeypatch.setattr(heap, "_malloc_trim", trim)
    monkeypatch.setattr(heap, "_resident_bytes", lambda: process["resident"] * MIB)
    trimmer = heap.HeapTrimmer()
    for resident, used in [(1000, 900), (1090, 900), (1200, 900), (1050, 900), (2000, 2000), (2100, 2000)]:
        process.update(resident=resident, used=used)
        trimmer.trim_if_grown()
    assert trimmed_at == [1200, 2000]
