import psutil
import pytest
import torch

from askwhy_server.inference.backends.threads import release_openmp_threads


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux builds of torch use GNU OpenMP")
def test_released_openmp_threads_exit_and_restart_on_the_next_operation():
    def get_thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    original_thread_count, values = torch.get_num_threads(), torch.ones(1_000_000)
    torch.set_num_threads(3)
    try:
        assert (values + 1).sum() == 2_000_000
        thread_ids_before_release = get_thread_ids()
        release_openmp_threads()
        assert (values + 1).sum() == 2_000_000
        assert len(thread_ids_before_release - get_thread_ids()) >= 2
        assert len(get_thread_ids() - thread_ids_before_release) >= 2
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(original_thread_count)
