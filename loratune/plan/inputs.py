"""What the planner knows of the data and of the model's size."""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from loratune.config import Config
from loratune.config.objectives import objective_entry
from loratune.data.steps import Steps, split_step
from loratune.data.store import Examples
from loratune.model.adapters.parameters import trained_copies
from loratune.model.experts import FrozenStack
from loratune.model.network import Network
from loratune.weights.blocks import WeightBlock

_SAMPLED_STEPS = 64
_SPLIT_EXAMPLES = 512  # splitting steps is slow, and is done for each micro-batch size that is considered


@dataclass(frozen=True)
class Split:
    """How steps fall into micro-batches under one token budget, on the busiest rank."""

    tokens: int  # in the largest micro-batch
    count: int  # the most micro-batches in a step
    mean_tokens: float
    mean_count: float
    padding: float = 1.0  # by how much it multiplies the largest step's tokens


def _by_example(examples: Examples, counts: np.ndarray) -> np.ndarray:
    """Sums over each example's sequences. A pair's prompt counts twice, which leaves room for its keys' copies."""
    return counts.reshape(-1, examples.sequences_per_example).sum(axis=1)


def _padded_lengths(examples: Examples) -> np.ndarray:
    """Each example's tokens, with its sequences padded to the longest of them."""
    count = examples.sequences_per_example
    return examples.lengths.reshape(-1, count).max(axis=1) * count


@dataclass(frozen=True)
class Rollouts:
    """The replies that a step samples before it trains on them."""

    longest_prompt: int
    new_tokens: int
    group_size: int

    def tokens(self, prompts: np.ndarray) -> np.ndarray:
        """In each prompt's group, at most. As in a pair, the prompt counts for each reply."""
        return self.group_size * (prompts + self.new_tokens)


@dataclass(frozen=True)
class DataShape:
    steps: list[list[int]]  # the examples' lengths in the first steps
    total_steps: int  # 0 where it is not known
    longest: int
    target_share: float = 1.0  # the most that any example has
    mean_target_share: float = 1.0
    sequences_per_example: int = 1
    is_padded: bool = False  # whether micro-batches are, so that their budget counts the padding
    # `steps` and `longest` with each example's sequences padded to one length. None where that changes nothing.
    padded_steps: list[list[int]] | None = None
    padded_longest: int | None = None
    rollouts: Rollouts | None = None

    @classmethod
    def of(cls, config: Config, examples: Examples, evaluation: Examples | None = None) -> "DataShape":
        lengths = _by_example(examples, examples.lengths)
        targets = _by_example(examples, examples.target_counts)
        steps = Steps(config, len(lengths))
        sampled = range(1, min(steps.total, _SAMPLED_STEPS) + 1)
        members = [steps.examples(step) for step in sampled]
        data_sets = [each for each in (examples, evaluation) if each is not None]
        if examples.is_prompts:
            longest_prompt = max(int(each.lengths.max()) for each in data_sets)
            return cls._of_prompts(config, [lengths[own] for own in members], steps.total, longest_prompt)
        padded_lengths = _padded_lengths(examples)
        return cls(
            steps=[lengths[own].tolist() for own in members],
            total_steps=steps.total,
            longest=max(int(_by_example(each, each.lengths).max()) for each in data_sets),
            target_share=float((targets / lengths).max()),
            mean_target_share=float(targets.sum() / lengths.sum()),
            sequences_per_example=examples.sequences_per_example,
            padded_steps=[padded_lengths[own].tolist() for own in members],
            padded_longest=max(int(_padded_lengths(each).max()) for each in data_sets),
        )

    @classmethod
    def _of_prompts(cls, config: Config, steps: list[np.ndarray], total_steps: int, longest: int) -> "DataShape":
        """With every reply as long as it may be. `steps` has the prompts' lengths."""
        rollouts = Rollouts(longest, config.max_new_tokens, config.num_generations)
        prompts = np.concatenate(steps)
        return cls(
            steps=[rollouts.tokens(own).tolist() for own in steps],
            total_steps=total_steps,
            longest=int(rollouts.tokens(np.array(longest))),
            target_share=float(rollouts.new_tokens / (prompts.min() + rollouts.new_tokens)),
            mean_target_share=float(rollouts.new_tokens / (prompts.mean() + rollouts.new_tokens)),
            sequences_per_example=rollouts.group_size,
            rollouts=rollouts,
        )

    @classmethod
    def of_full_rows(cls, config: Config, length: int) -> "DataShape":
        """The worst case, for a plan with no data set."""
        if objective_entry(config.objective).rows == "prompts":
            return cls._of_prompts(config, [np.full(config.batch_size, length)], config.max_steps or 0, length)
        sequences = 2 if objective_entry(config.objective).rows == "pairs" else 1
        longest = sequences * length
        steps = [[longest] * config.batch_size]
        return cls(steps, config.max_steps or 0, longest, sequences_per_example=sequences)

    def padded(self) -> "DataShape":
        """The same data, for a model that runs padded batches."""
        steps = self.padded_steps or self.steps
        longest = self.padded_longest or self.longest
        return replace(self, steps=steps, longest=longest, is_padded=True, padded_steps=None, padded_longest=None)

    def apart(self) -> "DataShape":
        """The same groups of replies, for a model that runs one sequence at a time."""
        count = self.sequences_per_example
        steps = [[length // count for length in step for _ in range(count)] for step in self.steps]
        return replace(self, steps=steps, longest=self.longest // count, sequences_per_example=1)

    def with_shorter_replies(self, new_tokens: int) -> "DataShape":
        """The same prompts, with another `max_new_tokens`."""
        assert self.rollouts is not None
        saved = self.sequences_per_example * (self.rollouts.new_tokens - new_tokens)
        steps = [[length - saved for length in step] for step in self.steps]
        rollouts = replace(self.rollouts, new_tokens=new_tokens)
        return replace(self, steps=steps, longest=self.longest - saved, rollouts=rollouts)

    def cut(self, length: int) -> "DataShape":
        """The same data, with no example longer than `length`."""
        steps = [[min(own, length) for own in step] for step in self.steps]
        return replace(self, steps=steps, longest=min(self.longest, length), padded_steps=None, padded_longest=None)

    @cached_property
    def step_tokens(self) -> int:
        """In the largest step."""
        return max(map(sum, self.steps))

    @cached_property
    def mean_length(self) -> float:
        return fmean(length for step in self.steps for length in step)

    @cached_property
    def mean_context(self) -> float:
        """How many tokens precede the average token in its example."""
        lengths = [length for step in self.steps for length in step]
        replies = self.sequences_per_example if self.rollouts else 1  # which do not see each other
        return fmean(lengths, weights=lengths) / replies / 2

    def _micro_batch_sizes(self, lengths: list[int], ranks: int, budget: int) -> np.ndarray:
        """The tokens in each of a step's micro-batches, padding included: [ranks, rounds]."""

        def size(members: list[int]) -> int:
            own = [lengths[index] for index in members]
            return len(own) * max(own, default=0) if self.is_padded else sum(own)

        shares = split_step(list(range(len(lengths))), lengths, ranks, budget, self.is_padded)
        return np.array([[size(members) for members in share] for share in shares])

    def split(self, ranks: int, budget: int) -> Split:
        """From the first steps and the largest one, split as the loop will split them."""
        first_steps = self.steps[: max(1, _SPLIT_EXAMPLES // len(self.steps[0]))]
        largest_step = max(self.steps, key=sum)
        steps = first_steps if largest_step in first_steps else [*first_steps, largest_step]
        sizes = [self._micro_batch_sizes(lengths, ranks, budget) for lengths in steps]
        # Ranks wait for each other, so the largest micro-batch in each round counts.
        busiest = [own.max(axis=0).tolist() for own in sizes]

        typical = busiest[: len(first_steps)]
        mean_count = fmean(len(rounds) for rounds in typical)
        return Split(
            tokens=max(self.longest, *(max(rounds) for rounds in busiest)),
            count=max(len(rounds) for rounds in busiest),
            mean_tokens=fmean(sum(rounds) for rounds in typical) / mean_count,
            mean_count=mean_count,
            padding=max(int(own.sum()) for own in sizes) / self.step_tokens,
        )


@dataclass(frozen=True)
class BlockSize:
    """Bytes."""

    matrices: int
    small: int
    adapters: int

    @classmethod
    def of(cls, block: WeightBlock) -> "BlockSize":
        tensors = [tensor for _, _, tensor in block.small_tensors()]
        adapters = sum(tensor.nbytes for tensor in tensors if tensor.requires_grad)
        return cls(block.nbytes, sum(tensor.nbytes for tensor in tensors) - adapters, adapters)


@dataclass(frozen=True)
class LayerShape:
    """The average decoder layer, as far as its time depends on it."""

    parameters: float
    active_parameters: float  # those that a token meets: fewer in a mixture of experts
    last_parameters: float  # of the last product, which a recomputed layer leaves out
    widths: float  # of all its products' inputs and outputs, for one token
    attention_width: int  # heads times their width
    window: int  # of sliding attention, or 0
    windowed_share: float  # of the layers
    experts: int
    expert_share: float = 1.0  # of the experts, those that a token meets
    active_expert_parameters: float = 0.0

    @classmethod
    def of(cls, network: Network) -> "LayerShape":
        spec = network.spec
        count = max(1, len(network.layer_blocks))
        experts = spec.size("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
        chosen = spec.size("num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk", "moe_k")
        expert_share = chosen / experts if experts and chosen else 1

        parameters = active = in_experts = last = widths = 0.0
        for block in network.layer_blocks or [network.rest]:
            used = 0.0
            for frozen in block.frozen_weights:
                is_expert = ".experts." in frozen.name
                share = expert_share if is_expert else 1
                used = share * frozen.format.rows * frozen.format.columns
                parameters += frozen.format.rows * frozen.format.columns
                active += used
                in_experts += used if is_expert else 0
                widths += share * (frozen.format.rows + frozen.format.columns)
            last += used

        heads = spec.size("num_attention_heads")
        head_width = spec.size("head_dim") or spec.size("hidden_size") // max(1, heads)
        kinds = getattr(spec.text_config, "layer_types", None) or ["sliding_attention"]
        return cls(
            parameters=parameters / count,
            active_parameters=active / count,
            last_parameters=last / count,
            widths=widths / count,
            attention_width=heads * head_width,
            window=spec.size("sliding_window"),
            windowed_share=kinds.count("sliding_attention") / len(kinds),
            experts=experts if network.has_experts else 0,
            expert_share=expert_share,
            active_expert_parameters=in_experts / count,
        )


@dataclass(frozen=True)
class ModelSize:
    layers: list[BlockSize]
    rest: BlockSize
    tables: int  # the bytes of the embedding and the head
    layer_shape: LayerShape
    hidden_width: int
    has_experts: bool
    trained_copies: float  # adapters, their gradients, Adam's moments and any 16-bit copy, in adapters' sizes
    saved_copies: float = 3  # of those, the ones in a checkpoint
    expert_adapters: int = 0  # the bytes of those on stacked experts
    whole_modules: int = 0  # and of those of `modules_to_save`
    trains_head: bool = False
    mixer_ops: tuple[str, ...] = ()

    @classmethod
    def of(cls, network: Network) -> "ModelSize":
        spec = network.spec
        moments = 2 if spec.config.optimizer == "adamw" else 0.6
        stacks = [module for module in network.modules() if isinstance(module, FrozenStack)]
        expert_adapters = sum(factor.nbytes for stack in stacks for factor in stack.parameters())
        copies = trained_copies(network)
        whole_modules = sum(parameter.nbytes for copy in copies.values() for parameter in copy.parameters())
        copied_share = 1 - (expert_adapters + whole_modules) / sum(adapter.nbytes for adapter in network.adapters())
        narrow_copy = 0 if spec.dtype == "fp32" else 0.5 * copied_share
        return cls(
            layers=[BlockSize.of(block) for block in network.layer_blocks],
            rest=BlockSize.of(network.rest),
            tables=sum(block.nbytes for block in network.table_blocks),
            layer_shape=LayerShape.of(network),
            hidden_width=spec.size("hidden_size", "d_model") or 4096,
            has_experts=network.has_experts,
            trained_copies=2 + moments + narrow_copy,
            saved_copies=1 + moments,
            expert_adapters=expert_adapters,
            whole_modules=whole_modules,
            trains_head=getattr(network.model.get_output_embeddings(), "copy", None) is not None,
            mixer_ops=tuple(network.mixer_ops),
        )

    @cached_property
    def outer_matrices(self) -> int:
        return self.rest.matrices + self.tables

    @cached_property
    def layer_matrices(self) -> int:
        return sum(layer.matrices for layer in self.layers)

    @cached_property
    def largest_layer(self) -> int:
        return max((layer.matrices for layer in self.layers), default=0)

    @cached_property
    def small(self) -> int:
        return sum(block.small for block in (self.rest, *self.layers))

    @cached_property
    def adapters(self) -> int:
        return sum(block.adapters for block in (self.rest, *self.layers))

    def trained(self, adapter_bytes: int) -> int:
        """All that training these adapters keeps on their device."""
        # The hundredth is Adam's step counts and the gradient norms, a few bytes for each adapter matrix.
        return int(adapter_bytes * (self.trained_copies + 0.01))
