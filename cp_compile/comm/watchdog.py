"""Every wait for other ranks. None lasts for ever, and one that fails says which rank is to blame."""

import collections
import contextlib
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from cp_compile.comm.heartbeat import INTERVAL, Answer, Heartbeat, Progress, describe
from cp_compile.compat.autograd import StopRecomputation, backward_task
from cp_compile.compat.distributed import abort_group, collectives_started, timeout_of
from cp_compile.errors import RankFailureError, RankMismatchError

#: Waits for up to so many seconds, and says whether the thing has happened.
Poll = Callable[[float], bool]
Answers = Mapping[int, Answer | None]

_SAME_CALLS = "Every rank of a group must make the same compiled calls, backward passes and gathers."
#: Answers after which a rank in another collective is stuck, and not just about to return.
_SIGHTINGS = 4


class Watchdog:
    """One rank's view of one group. Ranks have their numbers in the world here, as in torchrun's logs."""

    def __init__(self, group: dist.ProcessGroup, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._group, self._name = weakref.ref(group), group.group_name
        self._companions: list[dist.ProcessGroup] = []
        self._me, self._ranks = dist.get_rank(), dist.get_process_group_ranks(group)
        self._progress = heartbeat.progress[self._name] = Progress()
        # Between questions. Each reads the whole group's answers, so a large group asks less often.
        self._pause = 3 * INTERVAL * max(1, len(self._ranks) / 32)
        self._meetings: tuple[int, str] = 0, ""  # how many have taken place, and the last
        # A little under the process group's own, whose error would name no rank.
        self._default_timeout = 0.9 * timeout_of(group)
        #: The setting of the latest call.
        self.timeout: float | None = None
        #: The autograd task in which a graph's backward has begun and not ended.
        self.backward_task: int | None = None

    def start(self, collective: Callable[[], Any], blocks_host: bool) -> Callable[[], None]:
        """Start a collective. The function returned waits for it, or on a GPU has the stream wait."""
        self._resume()
        self._progress.started += 1
        work, number = collective(), self._progress.started

        def poll(seconds: float) -> bool:
            try:
                work.wait(timedelta(seconds=seconds))
            except RuntimeError:  # either the time is up, or the collective has failed
                if not work.is_completed():
                    return False
                work.wait()
            return True

        return (lambda: self.wait(poll, number)) if blocks_host else work.wait

    def wait(self, poll: Poll, number: int | None = None) -> None:
        """For something that needs every rank to have started collective `number`, by default the latest."""
        number, timeout = number or self._progress.started, self._timeout()

        def is_behind(progress: Progress) -> bool:
            return progress.started < number

        try:
            if answers := self._patiently(poll, timeout, is_behind):
                late = _whereabouts(answers, is_behind) or "all ranks take part, so the network may be at fault"
                self._give_up(
                    f"after {timeout:g} s, {late}. {_SAME_CALLS} If such a delay is normal, raise the option timeout."
                )
        except KeyboardInterrupt:
            self._close(f"rank {self._me} was interrupted.")
            raise

    def meet(self, purpose: str, timeout: float | None, advice: str) -> None:
        """Wait until every rank is here for the same purpose.

        It goes through the store, so a rank that is alone here disturbs no collective of the others.
        """
        self._resume()
        self._meet(purpose, timeout or self._timeout(), advice)

    def meet_to_connect(self) -> None:
        """Wait until every rank has come to its first call, since connecting cannot be watched."""
        self._resume()
        store, key = self._heartbeat.store, f"{self._name}/{self._ranks[0]}/connecting"
        self._progress.started += 1
        if store.add(key, 1) == len(self._ranks):
            store.set(f"{key}/all", "")
        self.wait(polling(lambda: store.check([f"{key}/all"])))

    def close_too(self, group: dist.ProcessGroup) -> None:
        self._companions.append(group)

    def _meet(self, purpose: str, timeout: float, advice: str) -> None:
        store, (count, previous) = self._heartbeat.store, self._meetings
        key = self._progress.meeting = f"{self._name}/{self._ranks[0]}/{count}/{purpose}"

        def is_absent(progress: Progress) -> bool:
            return progress.meeting != key

        try:
            if store.add(key, 1) == len(self._ranks):
                store.set(f"{key}/all", "")
            answers = self._patiently(polling(lambda: store.check([f"{key}/all"])), timeout, is_absent)
        finally:
            self._progress.meeting = ""
        if answers and store.add(key, -1) < len(self._ranks) - 1 and not store.check([f"{key}/all"]):
            absent = _whereabouts(answers, is_absent)
            raise RankMismatchError(f"cp_compile: rank {self._me} {advice} After {timeout:g} s, {absent}.")
        if previous and self._me == self._ranks[0]:  # everyone is past it
            for stale in (previous, f"{previous}/all"):
                store.delete_key(stale)
        self._meetings = count + 1, key

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        try:
            yield
        except StopRecomputation:  # a checkpoint has what it needs, after the graph has run
            raise
        except RankMismatchError:  # all ranks raise it, after the same collective
            raise
        except BaseException as error:
            self._progress.interruption = f"raised {describe(error)}"
            raise

    def _resume(self) -> None:
        """After an exception within a pass, the group can go on only if all ranks stopped at one place."""
        progress = self._progress
        if progress.verdict:
            raise RankFailureError(f"cp_compile: {progress.verdict}")
        if self.backward_task not in (None, backward_task()):
            progress.interruption, self.backward_task = "raised in a backward pass", None
        if progress.interruption:
            advice = f"{progress.interruption}, and the other ranks did not stop at the same place."
            self._meet(f"resume/{progress.started}", self._timeout(), advice)
            progress.interruption = ""

    def _timeout(self) -> float:
        return self.timeout or self._default_timeout

    def _patiently(self, poll: Poll, timeout: float, is_late: Callable[[Progress], bool]) -> Answers | None:
        """None once `poll` succeeds, or the last answers at the deadline. Any rank's compiling puts that off."""
        deadline, asked, compiles = time.monotonic() + timeout, 0, None
        sightings: collections.Counter[Any] = collections.Counter()
        try:
            while not poll(self._pause):
                before, compiles = compiles, self._heartbeat.sightings_of_compiles()
                if asked and compiles != before:
                    deadline = time.monotonic() + timeout
                if asked:
                    answers = self._answers(asked)
                    self._check(answers, is_late)
                    self._check_deadlock(answers, is_late, sightings)
                    if time.monotonic() > deadline:
                        return answers
                asked = self._heartbeat.ask()
        except RankFailureError:
            raise
        except RuntimeError as error:  # a connection has closed
            self._explain(error, is_late)
        return None

    def _answers(self, asked: int) -> Answers:
        return self._heartbeat.answers(asked, self._name, (rank for rank in self._ranks if rank != self._me))

    def _check(self, answers: Answers, is_late: Callable[[Progress], bool]) -> None:
        """Give up at once on a rank that will never come."""
        given = {rank: answer for rank, answer in answers.items() if answer}
        for answer in given.values():
            if answer.progress.verdict:
                self._give_up(answer.progress.verdict)
        for rank, (_, exit_error, progress, _) in given.items():
            if exit_error and is_late(progress):
                self._give_up(f"rank {rank} exited with {exit_error}")
            is_out_of_step = progress.started != self._progress.started or not self._progress.interruption
            if progress.interruption and is_late(progress) and is_out_of_step and not self._is_gathering():
                self._give_up(f"rank {rank} left a compiled call that the others are in: it {progress.interruption}")

    def _check_deadlock(
        self, answers: Answers, is_late: Callable[[Progress], bool], sightings: collections.Counter[Any]
    ) -> None:
        """Give up on a rank that keeps waiting for this one in another collective, such as a barrier."""
        for rank, answer in answers.items():
            if answer and answer.blocked_in and is_late(answer.progress) and not self._progress.meeting:
                function, group, number = answer.blocked_in
                mine = collectives_started(group)
                ahead = self._progress.started - answer.progress.started if group == self._name else 0
                sightings[rank, group, number] += mine is not None and mine - ahead < number
                if sightings[rank, group, number] == _SIGHTINGS:
                    self._give_up(
                        f"rank {rank} skipped this call, and waits in {function} at {answer.where}. {_SAME_CALLS}"
                    )

    def _is_gathering(self) -> bool:
        return bool(self._progress.meeting) and not self._progress.interruption

    def _explain(self, error: RuntimeError, is_late: Callable[[Progress], bool]) -> NoReturn:
        try:
            asked = self._heartbeat.ask()
            time.sleep(2 * self._pause)
            answers = self._answers(asked)
        except RuntimeError:
            self._give_up("the job's store has gone, so its host has exited or died. That is rank 0 or its launcher.")
        self._check(answers, lambda progress: True)
        if silent := [rank for rank, answer in answers.items() if not answer]:
            self._give_up(f"rank {', '.join(map(str, silent))} has died, or exited before this call. See its log.")
        late = _whereabouts(answers, is_late) or "all ranks take part"
        self._give_up(f"a collective failed with {describe(error)}; {late}.")

    def _close(self, verdict: str) -> None:
        """A collective that stays pending would pair with a later one, and keep the process from exiting."""
        self._progress.verdict = verdict
        with contextlib.suppress(RuntimeError):
            self._heartbeat.publish()
        for group in (*self._companions, self._group()):
            abort_group(group)

    def _give_up(self, verdict: str) -> NoReturn:
        self._close(verdict)
        raise RankFailureError(f"cp_compile: {verdict}")


def polling(has_happened: Callable[[], bool], longest_nap: float = 0.002) -> Poll:
    """For what cannot be waited for with a timeout. The naps add a tenth to the wait at most."""

    def poll(seconds: float) -> bool:
        begin = time.monotonic()
        while not has_happened():
            if (waited := time.monotonic() - begin) > seconds:
                return False
            time.sleep(min(waited / 10, longest_nap))
        return True

    return poll


def _whereabouts(answers: Answers, is_late: Callable[[Progress], bool]) -> str:
    notes = [
        f"rank {rank} has not come, and is at {answer.where}"
        if answer
        else f"rank {rank} does not answer: it has exited, died or frozen"
        for rank, answer in answers.items()
        if not answer or is_late(answer.progress)
    ]
    if len(notes) > 4:
        notes[4:] = [f"and so for {len(notes) - 4} more"]
    return "; ".join(notes)
