"""Seeded random programs around scaled_dot_product_attention, whose operands are viewed, written to and reshaped.

Ingot drops a mask that it knows to be causal or full, and a repeat of key and value heads. Each program offers it such
chances, and then spoils some of them through an alias. The first letter of a name gives the tensor's role: `q`, `k`,
`v`, `m` for a mask, and `rounded` for a result.
"""

import math
import random

import torch
import torch.nn.functional as F
from random_programs import Program

DTYPES = ["float32"] * 6 + ["float64", "float16"]
LENGTHS = [1, 2, 4, 4, 6, 6, 8, 8, 9]
DEVICE = "device=x0.device"
TRIES = 4  # for one statement


def generate_attention(seed, differentiates=False):
    return _Generator(random.Random(f"attention {seed}"), differentiates).generate()


class _Generator:
    def __init__(self, rng, differentiates):
        self.rng = rng
        self.program = Program([], [], [], differentiates=differentiates)
        self.values = {}
        self.dtype = "torch." + rng.choice(DTYPES[:-1] if differentiates else DTYPES)
        self.batch = rng.choice([1, 1, 2])
        self.key_heads = rng.choice([1, 2, 2])
        self.repeats = rng.choice([1, 2, 2, 3])
        self.heads = self.key_heads * self.repeats
        self.queries = rng.choice(LENGTHS)
        self.keys = self.queries if rng.random() < 0.75 else rng.choice(LENGTHS)
        self.width = rng.choice([4, 8, self.keys])  # equal sizes keep a transposed operand usable

    def generate(self):
        rng, program = self.rng, self.program
        self.add_operand("q", self.heads, self.queries)
        self.add_operand("k", self.key_heads, self.keys)
        self.add_operand("v", self.key_heads, self.keys)
        self.attempt(self.new_mask)
        self.attempt(self.repeat_heads)
        on_masks = [self.view_mask, self.write_mask, self.derive_mask, self.new_mask] + [self.write_through_view] * 3
        on_heads = [self.write_heads, self.write_heads, self.repeat_heads]
        kinds = [*rng.choice([on_masks, on_masks, on_heads, on_masks + on_heads]), self.change_shape]
        for _ in range(rng.choice([1, 1, 2, 2, 3])):
            for _ in range(rng.randint(0, 3)):
                self.attempt(rng.choice(kinds))
            self.attempt(self.call)
            if rng.random() < 0.3:
                self.attempt(self.use_result)
        for _ in range(rng.randint(0, 2)):
            self.attempt(rng.choice(kinds))
        if not self.named("rounded"):  # changes of shape have left no operands that fit
            program.lines.append("rounded = F.scaled_dot_product_attention(x0, x0, x0)")
        program.outputs = self.named("rounded") or ["rounded"]
        if rng.random() < 0.25:
            program.outputs.append(self.pick(rng.choice("mmkv")))
        return program

    # Statements are kept if eager accepts them

    def attempt(self, kind):
        for _ in range(TRIES):
            try:
                lines = self.program.lines + kind()
                self.values = self.run(lines)
            except (RuntimeError, IndexError, ValueError, TypeError):
                continue
            self.program.lines = lines
            return

    def run(self, lines):
        """Starts afresh, since a statement that is rejected may have written to something."""
        values = {f"x{at}": x for at, x in enumerate(self.program.arguments())}
        exec("\n".join(lines), {"torch": torch, "F": F}, values)
        if results := [x.sum() for name, x in values.items() if name.startswith("rounded") and x.requires_grad]:
            sum(results).backward()  # raises if a saved tensor was written to
        return values

    def named(self, role):
        return [name for name in self.values if name.startswith(role)]

    def pick(self, role, fits=lambda tensor: True):
        names = [name for name in self.named(role) if fits(self.values[name])]
        return self.rng.choice(names[-2:] if self.rng.random() < 0.6 else names)

    def fresh(self, role):
        return f"{role}{len(self.named(role))}"

    def new_input(self, text):
        self.program.inputs.append(text)
        return f"x{len(self.program.inputs) - 1}"

    # Queries, keys and values

    def add_operand(self, role, heads, length):
        rng = self.rng
        if rng.random() < 0.6:
            source = self.new_input(f"whole({[self.batch, heads, length, self.width]}, {self.dtype}) / 2")
            lines = [f"{role}0 = {rng.choice([source, f'{source}.clone()', f'{source} * 2'])}"]
        else:
            source = self.new_input(f"whole({[self.batch, length, heads, self.width]}, {self.dtype}) / 2")
            in_place = [f"{role}0 = {source}.clone()", f"{role}0.transpose_(1, 2)"]
            lines = rng.choice([[f"{role}0 = {source}.transpose(1, 2)"]] * 2 + [in_place])
        self.attempt(lambda: lines)

    def repeat_heads(self):
        """Keys and values are mostly repeated alike. Some spellings put the heads in another order than GQA does."""
        spelling, lines = self.repetition(), []
        for role in "kv":
            first = len(self.named(role))
            names = [f"{role}0", *(f"{role}{first + at}" for at in range(len(spelling)))]
            lines += [f"{names[at + 1]} = {step.format(names[at])}" for at, step in enumerate(spelling)]
            spelling = spelling if self.rng.random() < 0.9 else self.repetition()
        return lines

    def repetition(self):
        """Steps, each a template for the result of the one before."""
        times = self.repeats
        grouped = [self.batch, self.key_heads, times, self.keys, self.width]
        whole = [self.batch, self.heads, self.keys, self.width]
        return self.rng.choice(
            [
                [f"{{0}}.repeat_interleave({times}, 1)"],
                [f"torch.repeat_interleave({{0}}, {times}, dim=1)"],
                [f"{{0}}[:, :, None].expand({grouped}).reshape({whole})"],
                [f"{{0}}[:, :, None, :, :].expand({grouped})", f"{{0}}.reshape({whole})"],
                ["{0}.unsqueeze(2)", f"{{0}}.expand({grouped}).flatten(1, 2)"],
                [f"{{0}}.unsqueeze(2).expand({grouped}).contiguous()", f"{{0}}.view({whole})"],
                [f"{{0}}.transpose(1, 2).repeat_interleave({times}, 2)", "{0}.transpose(1, 2)"],
                [f"{{0}}.repeat_interleave({times}, 1)", "{0}.clone()"],
                [f"{{0}}.expand({whole})"],
                [f"{{0}}[:, None].expand(-1, {times}, -1, -1, -1).reshape({whole})"],
                [f"{{0}}.repeat(1, {times}, 1, 1)"],
                [f"torch.stack([{{0}}] * {times}, 2).flatten(1, 2)"],
            ]
        )

    def write_heads(self):
        """To the source of a repeat, to a step on the way, or to its result."""
        role = self.rng.choice("kv")
        name = self.rng.choice([f"{role}0", self.pick(role, _is_writable)])
        return [self.write(self.rng.choice([name, self.view(name)]))]

    # Masks

    def new_mask(self):
        rng, name = self.rng, self.fresh("m")
        if rng.random() < 0.15:
            return self.mask_from_input(name)
        if rng.random() < 0.2:
            return self.mask_filled_in(name)
        allowed = self.pattern()
        mask = allowed if rng.random() < 0.6 else self.additive(allowed)
        return [f"{name} = {mask}{self.leading_dims()}"]

    def pattern(self):
        """A boolean mask of queries by keys."""
        rows, columns = self.queries, self.keys
        ones = f"torch.ones({rows}, {columns}, dtype=torch.bool, {DEVICE})"
        row = f"torch.arange({rows}, {DEVICE})[:, None]"
        column = f"torch.arange({columns}, {DEVICE})"
        larger = f"torch.ones({rows + 3}, {columns + 3}, dtype=torch.bool, {DEVICE})"
        causal = [
            f"{ones}.tril()",
            f"{ones}.tril_()",
            f"({row} >= {column})",
            f"{larger}.tril()[:{rows}, :{columns}]",
            f"torch.ones({columns}, {rows}, dtype=torch.bool, {DEVICE}).triu().t()",
        ]
        full = [ones, f"x0.new_ones({rows}, {columns}, dtype=torch.bool)"]
        others = [
            f"{ones}.tril().triu(-2)",
            f"{ones}.tril({self.rng.choice([-1, 1, columns - rows])})",
            f"{ones}.triu()",
            f"({column} < {self.rng.randint(1, columns)}).expand({rows}, {columns})",
        ]
        return self.rng.choice(self.rng.choice([causal, causal, causal, full, others]))

    def additive(self, allowed):
        zero = f"torch.zeros((), dtype={self.dtype}, {DEVICE})"
        filled = f"torch.zeros_like({allowed}, dtype={self.dtype}).masked_fill(~{allowed}, {self.hidden()})"
        return self.rng.choice([f"torch.where({allowed}, {zero}, {self.hidden()})"] * 2 + [filled])

    def hidden(self):
        """What an additive mask holds where a key is not to be seen. A small number only weakens it."""
        return self.rng.choice(["-torch.inf", "-torch.inf", f"torch.finfo({self.dtype}).min", "-2.0"])

    def leading_dims(self):
        expanded = f".expand({self.batch}, {self.rng.choice([1, self.heads])}, -1, -1)"
        return self.rng.choice(["", "", "", "[None, None]", expanded, f"{expanded}.clone()"])

    def mask_filled_in(self, name):
        """It becomes causal only by a write."""
        shape = [self.queries, self.keys]
        future = f"torch.ones({shape}, dtype=torch.bool, {DEVICE}).triu(1)"
        if self.rng.random() < 0.5:
            start, hidden = f"torch.ones({shape}, dtype=torch.bool, {DEVICE})", "False"
        else:
            start, hidden = f"torch.zeros({shape}, dtype={self.dtype}, {DEVICE})", self.hidden()
        return [
            f"{name} = {start}",
            f"{name}{self.rng.choice(['', '[:]', '.detach()'])}.masked_fill_({future}, {hidden})",
        ]

    def mask_from_input(self, name):
        rng = self.rng
        shape = [self.queries, self.keys]
        padding = f"whole({[self.batch, 1, 1, self.keys]}, torch.int64) > -2"
        causal = f"(whole({shape}, torch.int64) < 4).tril()"
        source = self.new_input(rng.choice([padding, causal, f"whole({shape}, {self.dtype})"]))
        combined = [f"{source} & {self.pattern()}", self.additive(f"({source} & {self.pattern()})")]
        return [f"{name} = {rng.choice([source, source, *combined])}"]

    def derive_mask(self):
        """A copy, which later writes to its source must not reach."""
        name = self.pick("m")
        spellings = [f"{name}.clone()", f"{name}.mT.contiguous().mT", f"torch.cat({name}.chunk(2, -1), -1)"]
        if self.values[name].dtype is torch.bool:
            expanded = f"{name}.expand({self.batch}, {self.heads}, -1, -1)"
            spellings += [f"{name} & {self.pattern()}", self.additive(name), self.additive(expanded)]
        return [f"{self.fresh('m')} = {self.rng.choice(spellings)}"]

    def view_mask(self):
        return [f"{self.fresh('m')} = {self.view(self.pick('m'))}"]

    def write_mask(self):
        name = self.pick("m", _is_writable)
        return [self.write(name)]

    def write_through_view(self):
        name = self.pick("m", _is_writable)
        return [self.write(self.view(name))]

    # What applies to any tensor

    def view(self, name):
        rng, x = self.rng, self.values[name]
        dim = rng.choice([-1, -2]) if x.dim() > 1 else -1
        size = x.shape[dim]
        cut = rng.randrange(size)
        pieces = [
            f".split({[cut + 1, size - cut - 1]}, {dim})[0]",
            f".split(2, {dim})[-1]",
            f".chunk(2, {dim})[{rng.choice([0, -1])}]",
            f".unbind({dim})[{cut}]",
            f".tensor_split(2, {dim})[0]",
        ]
        parts = [
            f".narrow({dim}, {cut}, 1)",
            f".select({dim}, {cut})",
            f"[..., {rng.randrange(x.shape[-1])}:]",
            "[..., ::2]",
            ".diagonal(0, -2, -1)",
        ]
        wholes = [
            ".transpose(-1, -2)",
            ".mT",
            "[None]",
            f".expand({list(x.shape)})",
            f".expand({self.batch}, {self.heads}, -1, -1)",
            ".view(-1)",
            ".detach()",
            f".to({x.dtype})",
            ".to(x0.device)",
            ".contiguous()",
            f".type_as({name})",
            f".chunk(1, {dim})[0]",
        ]
        if not self.program.differentiates:  # a write through it hides from autograd, which then has no right answer
            wholes.append(".data")
        return name + rng.choice(rng.choice([pieces, parts, wholes]))

    def write(self, target):
        x = eval(target, {"torch": torch}, self.values)
        if not _is_writable(x):
            raise ValueError("what is written through a view that overlaps itself is undefined")
        rng = self.rng
        is_boolean = x.dtype is torch.bool
        is_mask = target.startswith("m")
        number = rng.choice(["True", "False"] if is_boolean else ["0.0", self.hidden()] if is_mask else ["1.0", "-2.0"])
        some = f"(torch.arange({target}.shape[-1], {DEVICE}) % 2 == 0)"
        filled = f"torch.full_like({target}, {number})"
        writes = [
            f"{target}.fill_({number})",
            f"{target}.zero_()",
            f"{target}[..., {rng.choice(['0', '-1', '1:', ':'])}] = {number}",
            f"{target}.masked_fill_({some}, {number})",
            f"{target}.copy_({target}.flip(-1))",
            f"torch.where({some}, {filled}, {target}.clone(), out={target})",
            f"torch._foreach_zero_([{target}])",
            f"torch._foreach_copy_([{target}], [{filled}])",
            f"torch.ops.aten.fill_.Scalar({target}, {number})",
        ]
        if is_boolean:
            writes += [
                f"{target}[...] &= {some}",
                f"{target}.logical_not_()",
                f"torch.ne({filled}, {some}, out={target})",
            ]
            writes += [f"{target} {rng.choice('&|^')}= {some}"] * 2 * target.isidentifier()
        else:
            writes += [
                f"{target}[...] -= 1",
                f"torch._foreach_mul_([{target}], 0.5)",
                f"F.relu({target}, inplace=True)",
            ]
        # Dynamo takes only a contiguous `out`.
        return rng.choice([write for write in writes if x.is_contiguous() or "out=" not in write])

    def change_shape(self):
        names = [self.pick(self.rng.choice(["m", "m", "q", "k", "v", "rounded"]))]
        if names[0][0] in "kv" and self.rng.random() < 0.7:  # both, so that a later call can take them
            names = [name for role in "kv" if (name := role + names[0][1:]) in self.values]
        if any(self.values[name] is self.values[x] for name in names for x in self.named("x")):
            raise ValueError("Dynamo does not trace a change of an input's shape")
        change = self.shape_change()
        return [name + change for name in names]

    def shape_change(self):
        changes = [".squeeze_(0)", ".squeeze_()", ".unsqueeze_(0)", ".transpose_(-1, -2)", ".transpose_(1, 2)", ".t_()"]
        return self.rng.choice(changes)

    # Calls

    def call(self):
        rng = self.rng
        is_chained = self.named("rounded") and self.dtype != "torch.float16" and rng.random() < 0.2
        query = self.pick("rounded" if is_chained else "q")
        q = self.values[query]
        shares_heads = rng.random() < 0.1

        def suits_query(k):
            has_heads = shares_heads or min(q.dim(), k.dim()) < 3 or k.shape[-3] in (1, q.shape[-3])
            return 2 <= k.dim() <= max(4, q.dim()) and k.shape[-1] == q.shape[-1] and has_heads

        key = self.pick_latest("k", suits_query)
        k = self.values[key]
        arguments = [query, key, self.pick_latest("v", lambda v: v.shape == k.shape)]
        if rng.random() < 0.7:
            scores = (*q.shape[:-1], k.shape[-2])
            mask = self.pick("m", lambda m: m.dim() >= 2 and _broadcasts_to(m.shape, scores))
            arguments.append(rng.choice([mask, f"attn_mask={mask}"]))
        elif rng.random() < 0.5:
            arguments.append("is_causal=True")
        if rng.random() < 0.15:
            arguments.append("scale=0.25")
        if shares_heads:
            arguments.append("enable_gqa=True")
        return [f"{self.fresh('rounded')} = F.scaled_dot_product_attention({', '.join(arguments)})"]

    def pick_latest(self, role, fits):
        return [name for name in self.named(role) if fits(self.values[name])][-1]

    def use_result(self):
        """Views that need the result's strides to be eager's, and changes in place."""
        name = self.named("rounded")[-1]
        rows = math.prod(self.values[name].shape[:1])
        return self.rng.choice(
            [
                [f"{name} = {name}{self.shape_change()} + 1"],
                [name + self.shape_change()],
                [f"{name} = {name}.transpose(1, 2).view({rows}, -1)"],
                [f"{name} = {name}.view({rows}, -1)"],
                [f"{name}.mul_(2)"],
            ]
        )


def _is_writable(x):
    return all(stride or size == 1 for size, stride in zip(x.shape, x.stride(), strict=True))


def _broadcasts_to(shape, target):
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
