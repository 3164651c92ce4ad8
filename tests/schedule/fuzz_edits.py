"""Perturbs a tensor-core schedule, so that it lands near the border of what is legal, on either side."""

from contextlib import suppress
from dataclasses import replace

from fuzz_steps import BLOCKS, THREADS, Drawer

from ingot import ScheduleError

INSTRUCTIONS = ["mma", "wgmma", "tma"]
AXES = [*BLOCKS, *THREADS, "cluster", "producer"]
MEMORIES = ["registers", "shared", "global"]


def take_perturbed(rng, s, steps):
    """Takes the steps on a public `Schedule`, with up to three edits. Those that are refused are passed over."""
    steps, additions = list(steps), []
    for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 2, 3])):
        if rng.random() < 0.35:
            additions.append(rng.choice([len(steps), rng.randint(len(steps) // 2, len(steps))]))
        else:
            rng.choice([drop, drop, drop_alike, swap, move, repeat, alter, alter, alter_alike, alter_alike])(rng, steps)
    s.restart()
    adder, schedule = _Adder(rng, s), s.stages[0].schedule
    for at in range(len(steps) + 1):
        with suppress(ScheduleError):
            schedule.replay(steps[at - 1 : at] if at else [])
        for _ in range(additions.count(at)):
            adder.add_step()


def _pick(rng, steps):
    """The position of a step. Each kind is as likely, or nearly all would be splits."""
    method = rng.choice(sorted({step.method for step in steps}))
    return rng.choice([at for at, step in enumerate(steps) if step.method == method])


def _are_alike(first, second):
    """Whether they do the same, though perhaps to other stages and loops."""
    return (first.method, first.args[-1:]) == (second.method, second.args[-1:])


def drop(rng, steps):
    del steps[_pick(rng, steps)]


def drop_alike(rng, steps):
    chosen = steps[_pick(rng, steps)]
    steps[:] = [step for step in steps if not _are_alike(step, chosen)]


def swap(rng, steps):
    at = max(1, _pick(rng, steps))
    steps[at - 1], steps[at] = steps[at], steps[at - 1]


def move(rng, steps):
    step = steps.pop(_pick(rng, steps))
    steps.insert(rng.randint(0, len(steps)), step)


def repeat(rng, steps):
    at = _pick(rng, steps)
    steps.insert(rng.choice([at, len(steps)]), steps[at])


def alter(rng, steps):
    at = _pick(rng, steps)
    if args := list(steps[at].args):
        which = rng.randrange(len(args))
        args[which] = _altered(rng, args[which])
        steps[at] = replace(steps[at], args=tuple(args))


def alter_alike(rng, steps):
    """Stages that are altered alike still share their loops."""
    chosen = steps[_pick(rng, steps)]
    if chosen.args:
        last = _altered(rng, chosen.args[-1])
        steps[:] = [replace(step, args=(*step.args[:-1], last)) if _are_alike(step, chosen) else step for step in steps]


def _altered(rng, argument):
    if type(argument) is int:
        return rng.choice([argument - 1, argument + 1, argument // 2, argument * 2, argument + 8 * (argument > 8)])
    if isinstance(argument, list) and len(argument) > 1:
        first, second = rng.sample(range(len(argument)), 2)
        swapped = list(argument)
        swapped[first], swapped[second] = argument[second], argument[first]
        return swapped
    for choices in (INSTRUCTIONS, AXES, MEMORIES):
        if argument in choices:
            return rng.choice(choices)
    return argument


class _Adder(Drawer):
    def __init__(self, rng, s):
        super().__init__(rng, s, is_gpu=True)

    def add_step(self):
        special = [self.defer, self.defer, self.pipeline, self.tensorize]
        ordinary = [self.reshape, self.bind, self.nest, self.nest, self.store, self.store, self.cache, self.hint]
        self.attempt(self.rng.choice([*special, *ordinary, self.rfactor]), self.rng.choice(self.s.stages))

    def defer(self, stage):
        stage.defer(self.position(stage))

    def pipeline(self, stage):
        stage.pipeline(self.rng.choice([1, 2, 3, 4]))

    def tensorize(self, stage):
        stage.tensorize(self.position(stage), self.rng.choice(INSTRUCTIONS))
