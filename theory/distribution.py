"""A joint distribution over named discrete variables."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bitfold.common.signatures import get_signature
from bitfold.errors import InputError
from bitfold.theory import checks, measures
from bitfold.theory.checks import Values

type Names = str | Sequence[str]
# A variable's name, or a function whose parameters are named after variables.
type Quantity = str | Callable[..., Any]

MAX_CELLS = 1 << 26
INDEPENDENCE_TOLERANCE = 1e-9


class Distribution:
    """A joint distribution over named discrete variables.

    `numpy.asarray` returns the table, so the information measures accept a `Distribution`. An
    `event` or a `quantity` is a function whose parameters are named after variables. Every method
    raises `InputError` for an unknown variable name or a table of more than `MAX_CELLS` cells.

    Args:
        table: Probabilities that sum to 1, with one axis per variable.
        variables: A mapping from the name of each axis to its distinct values, or only the names,
            in which case the values are 0, 1, ….

    Raises:
        InputError: `table` is not a distribution, or `variables` does not match its shape.
    """

    def __init__(self, table: Values, variables: Names | Mapping[str, Iterable[Hashable]]) -> None:
        self.table = checks.as_probabilities(table, "table")
        self.table.flags.writeable = False
        names = _as_names(variables)
        if not names or len(names) != self.table.ndim:
            raise InputError(f"variables names {len(names)} axes, but table has {self.table.ndim}")
        self.variables: dict[str, tuple[Any, ...]] = {}
        for name, size in zip(names, self.table.shape, strict=True):
            values = _to_python_list(
                variables[name] if isinstance(variables, Mapping) else range(size)
            )
            if not len(values) == len(set(values)) == size:
                raise InputError(
                    f"variables must give {name!r} {size} distinct values, but gives {len(values)},"
                    f" of which {len(set(values))} are distinct"
                )
            self.variables[name] = tuple(values)

    @classmethod
    def from_counts(
        cls, counts: Values, variables: Names | Mapping[str, Iterable[Hashable]]
    ) -> "Distribution":
        """Return the relative frequencies of `counts`, whose axes `variables` describes.

        Raises:
            InputError: A count is invalid, all are 0, or `variables` does not match the shape.
        """
        return cls(checks.normalize(counts), variables)

    @classmethod
    def from_samples(cls, /, **samples: Iterable[Hashable]) -> "Distribution":
        """Return the empirical distribution of `samples`, one sequence per variable name.

        Raises:
            InputError: The sequences are empty, differ in length, or contain NaN or unhashable
                values.
        """
        return cls._from_columns(
            {name: _to_python_list(column) for name, column in samples.items()}, None
        )

    @classmethod
    def from_space(
        cls, space: Iterable[Any] | Mapping[Any, float], /, **variables: Callable[[Any], Hashable]
    ) -> "Distribution":
        """Return the joint distribution of random variables on a sample space.

        Args:
            space: A mapping from outcomes to probabilities, or equally likely outcomes.
            **variables: For each variable name, a function from an outcome to its value.

        Raises:
            InputError: `space` is empty or invalid, or a value is NaN or unhashable.
        """
        outcomes = _to_python_list(space)
        weights = None
        if isinstance(space, Mapping):
            weights = checks.as_probabilities(list(space.values()), "space", ndim=1)
        return cls._from_columns(
            {name: list(map(f, outcomes)) for name, f in variables.items()}, weights
        )

    @classmethod
    def _from_columns(
        cls, columns: dict[str, list[Any]], weights: np.ndarray | None
    ) -> "Distribution":
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise InputError(f"samples must have equal, nonzero lengths, not {lengths}")
        variables = {name: _list_distinct_values(column, name) for name, column in columns.items()}
        shape = tuple(map(len, variables.values()))
        if math.prod(shape) > MAX_CELLS:
            raise InputError(f"the variables need a table of {shape}: over {MAX_CELLS:,} cells")
        indices = []
        for name, values in variables.items():
            index_by_value = {value: index for index, value in enumerate(values)}
            indices.append([index_by_value[value] for value in columns[name]])
        counts = np.zeros(shape)
        np.add.at(counts, tuple(indices), 1 if weights is None else weights)
        return cls.from_counts(counts, variables)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.table, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Distribution({np.array2string(self.table, separator=', ')}, {self.variables})"

    def iter_outcomes(self) -> Iterator[tuple[dict[str, Any], float]]:
        """Yield ({name: value}, probability) for each outcome of nonzero probability."""
        for index in map(tuple, np.argwhere(self.table)):
            pairs = zip(self.variables.items(), index, strict=True)
            yield {name: values[i] for (name, values), i in pairs}, float(self.table[index])

    def marginal(self, *names: str) -> "Distribution":
        """Return the marginal distribution of the variables `names`, with axes in that order."""
        table = self._compute_grouped_marginal(*_as_names(names))
        return Distribution(table, {name: self.variables[name] for name in names})

    def given(self, event: Callable[..., bool] | None = None, /, **values: Any) -> "Distribution":
        """Return the distribution conditioned on `event` and on the variables' `values`.

        Raises:
            InputError: The condition has probability 0.
        """
        table = self._restrict_table(event, values)
        if not table.any():
            conditions = [f"{name}={value!r}" for name, value in values.items()]
            description = " and ".join(conditions if event is None else ["event", *conditions])
            raise InputError(f"cannot condition on {description}: its probability is 0")
        return Distribution.from_counts(table, self.variables)

    def probability(self, event: Callable[..., bool] | None = None, /, **values: Any) -> float:
        """Return the probability that `event` is true and the variables equal `values`."""
        return float(self._restrict_table(event, values).sum())

    def conditional(self, name: str, given: str) -> np.ndarray:
        """Return p(`name` | `given`) as a matrix (values of `given`, values of `name`).

        Raises:
            InputError: A value of `given` has probability 0.
        """
        table = self._compute_grouped_marginal(given, name)
        for value, row in zip(self.variables[given], table, strict=True):
            if not row.any():
                raise InputError(f"cannot condition on {given}={value!r}: its probability is 0")
        return checks.normalize(table, axis=1)

    def expectation(self, quantity: Quantity) -> float:
        """Return the mean of `quantity`, a variable name or a function of variables.

        Raises:
            InputError: A value of `quantity` is not a real number.
        """
        numbers, weights = self._evaluate_numeric(quantity)
        return float(weights @ numbers)

    def variance(self, quantity: Quantity) -> float:
        """Return the variance of `quantity`, with the argument and errors of `expectation`."""
        numbers, weights = self._evaluate_numeric(quantity)
        return float(weights @ (numbers - weights @ numbers) ** 2)

    def entropy(self, *names: str, given: Names = (), base: float = 2) -> float:
        """Return H(`names` | `given`) in `base`. `names` defaults to all variables."""
        table = self._compute_grouped_marginal(given, names or tuple(self.variables))
        return float(measures.conditional_entropy(table, base))

    def mutual_information(
        self, first: Names, second: Names, given: Names = (), base: float = 2
    ) -> float:
        """Return I(`first`; `second` | `given`) in `base`. Each is a name or a list of names."""
        base_entropy = self.entropy(*_as_names(first), given=given, base=base)
        conditions = tuple(dict.fromkeys(_as_names(given) + _as_names(second)))
        return max(0.0, base_entropy - self.entropy(*_as_names(first), given=conditions, base=base))

    def independent(self, first: Names, second: Names, given: Names = ()) -> bool:
        """Return whether `first` and `second` are conditionally independent given `given`.

        Each is a name or a list of names. The test is p(x, y | z) = p(x | z) p(y | z) in every
        cell, with the relative tolerance `INDEPENDENCE_TOLERANCE`.
        """
        table = self._compute_grouped_marginal(first, second, given)
        product = table.sum(axis=1, keepdims=True) * table.sum(axis=0)
        return np.allclose(table * table.sum(axis=(0, 1)), product, INDEPENDENCE_TOLERANCE, atol=0)

    def _get_axis(self, name: str) -> int:
        if name not in self.variables:
            raise InputError(f"{name!r} is not a variable: they are {', '.join(self.variables)}")
        return list(self.variables).index(name)

    def _compute_grouped_marginal(self, *groups: Names) -> np.ndarray:
        """The marginal with one axis for each group. Groups may share variables."""
        axes = [[self._get_axis(name) for name in _as_names(group)] for group in groups]
        sizes = [[self.table.shape[axis] for axis in group] for group in axes]
        shape = tuple(map(math.prod, sizes))
        if math.prod(shape) > MAX_CELLS:
            raise InputError(f"{groups} need a table of {shape}: over {MAX_CELLS:,} cells")
        cells = np.nonzero(self.table)
        index = np.zeros_like(cells[0])
        for group in axes:
            for axis in group:
                index = index * self.table.shape[axis] + cells[axis]
        return np.bincount(index, self.table[cells], math.prod(shape)).reshape(shape)

    def _evaluate(self, quantity: Quantity) -> list[Any]:
        """Return the value of `quantity` at each outcome, in the order of `iter_outcomes`."""
        if isinstance(quantity, str):
            self._get_axis(quantity)
            return [outcome[quantity] for outcome, _ in self.iter_outcomes()]
        if not callable(quantity):
            raise InputError(f"{quantity!r} is neither a variable's name nor a function")
        parameters = get_signature(quantity).parameters.values()
        names = [p.name for p in parameters if p.default is p.empty or p.name in self.variables]
        columns = [self._evaluate(name) for name in names]
        rows = range(np.count_nonzero(self.table))
        return [quantity(*(column[row] for column in columns)) for row in rows]

    def _evaluate_numeric(self, quantity: Quantity) -> tuple[np.ndarray, np.ndarray]:
        name = quantity if isinstance(quantity, str) else "quantity"
        return checks.as_floats(self._evaluate(quantity), name, 1), self.table[self.table > 0]

    def _restrict_table(
        self, event: Callable[..., bool] | None, values: dict[str, Any]
    ) -> np.ndarray:
        """The table, with 0 wherever the event or the values do not hold."""
        table = self.table.copy()
        if event is not None:
            table[table > 0] *= np.array(self._evaluate(event), bool)
        for name, value in values.items():
            slices = np.moveaxis(table, self._get_axis(name), 0)
            slices[[bool(other != value) for other in self.variables[name]]] = 0
        return table


def _as_names(names: Names | Iterable[str]) -> tuple[str, ...]:
    name_tuple = (names,) if isinstance(names, str) else tuple(names)
    for name, count in Counter(name_tuple).items():
        if count > 1:
            raise InputError(f"the variable {name!r} is named twice")
    return name_tuple


def _to_python_list(values: Any) -> list[Any]:
    """Convert `values` to a list of Python objects, since tensors are hashed by identity."""
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _list_distinct_values(column: list[Any], name: str) -> list[Any]:
    """Return the distinct values of `column`: sorted if comparable, or else in input order."""
    try:
        values = list(dict.fromkeys(column))
    except TypeError as error:
        raise InputError(f"each value of {name} must be a number, a string or a tuple") from error
    if any(value != value for value in values):
        raise InputError(f"{name} holds NaN")
    try:
        return sorted(values)
    except TypeError:
        return values
