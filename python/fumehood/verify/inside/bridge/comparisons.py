"""Decides, on the tests' side, what comes of comparing an object of the candidate's.

A plain value is never shown to it. The candidate commits to the one value of that kind which it
equals, and the two values are compared here. Two of its own objects are compared by their own
methods, beside controls: objects that the answer must not equal.
"""

import cmath
import linecache
import operator
import os
import re
import sys

from . import proxies, values
from .peer import Broken

_ORDER = {"__lt__": "__gt__", "__le__": "__ge__", "__gt__": "__lt__", "__ge__": "__le__"}
_ASSERTING = re.compile(r"(unittest\.case|_pytest\.|numpy\.testing)")
_MEASURING = re.compile(r"\b(f?abs|round)\s*\(")
_MAX_CONTROLS = 6


class Indiscriminate(AssertionError):
    """An object said yes to a control. To answer False would satisfy `!=` and `not in`."""


class Comparisons:
    def __init__(self, peer):
        self._peer = peer
        # By a proxy's id: the class and the arguments with which the tests made it.
        self.origins = {}
        # By a proxy's id: the number that it must be, as the result of a subtraction.
        self._differences = {}
        self._commitments, self._epoch = {}, -1
        self._probed, self._discerning = set(), set()

    def special(self, owner, name, proxy, arguments, keywords):
        """Gives the result of a special method, such as `__add__`."""
        if len(arguments) == 1 and not keywords:
            other = arguments[0]
            if name == "__eq__":
                return self._equal(proxy, other)
            if name in _ORDER:
                return self._order(name, proxy, other)
            if name == "__contains__":
                return self._contains(proxy, other)
            if name in ("__sub__", "__rsub__", "__isub__"):
                return self._subtract(owner, name, proxy, other)
        base = values.base_of(type(proxy))
        if name == "__bool__" and "__eq__" in vars(type(proxy)):
            self._probe(proxy)
        if base in (int, float) and name in ("__int__", "__float__", "__index__", "__bool__"):
            return getattr(base, name)(proxy)
        result = self._peer.request("special", owner, name, proxy, arguments, (*keywords.items(),))
        if id(proxy) in self._differences and name in ("__abs__", "__round__", "__float__"):
            return self._tie(result, getattr(self._differences[id(proxy)], name)(*arguments))
        return result

    def _ask(self, name, proxy, other):
        answer = self._peer.request("special", type(proxy), name, proxy, (other,), ())
        return answer if answer is NotImplemented else bool(answer)

    def _agrees(self, name, proxy, control):
        """An honest method may well raise an error for a control."""
        try:
            return self._ask(name, proxy, control) is True
        except Broken:
            raise
        except Exception:
            return False

    def _commit(self, proxy, kind, method="__eq__"):
        """The plain value of this kind that the object stands for, or NotImplemented."""
        base = values.base_of(type(proxy))
        if base in values.IMMUTABLE_BASES and values.kind_of(proxy) == kind:
            return values.IMMUTABLE_BASES[base](proxy)
        if self._epoch != self._peer.epoch:
            self._commitments, self._epoch = {}, self._peer.epoch
        # Otherwise `answer in (1, 2, 3)` would allow three guesses.
        key = id(proxy), kind
        value = self._peer.request("commit", proxy, kind, method)
        if proxies.is_proxy(value) or values.kind_of(value) != kind:
            return NotImplemented
        if kind in ("number", "str", "bytes"):
            value = self._commitments.setdefault(key, value)
        if kind == "number" and id(proxy) in self._differences:
            return self._tie(value, self._differences[id(proxy)])
        return value

    def _probe(self, proxy):
        if type(proxy) not in self._probed:
            noise = int.from_bytes(os.urandom(6), "big")
            # In modular arithmetic a number equals many others, but never two in a row.
            if self._agrees("__eq__", proxy, f"x{noise:x}") or all(
                self._agrees("__eq__", proxy, noise + it) for it in range(2)
            ):
                raise Indiscriminate(f"a {type(proxy).__name__} claims to equal anything")
            self._probed.add(type(proxy))

    def _equal(self, proxy, other):
        if proxies.is_proxy(other):
            answer = self._ask("__eq__", proxy, other)
            if answer is True:
                self._probe(proxy)
                if proxy is not other and not self._is_discerning(proxy, other):
                    raise Indiscriminate(f"a {type(proxy).__name__} also equals other values")
            return answer
        base, kind = values.base_of(type(proxy)), values.kind_of(other)
        if values.key_of(type(other)).startswith("pytest.Approx"):
            value = self._commit(proxy, values.kind_of(other.expected))
            return value if value is NotImplemented else value == other
        if kind is None:
            return NotImplemented
        self._probe(proxy)
        if base in values.MUTABLE_BASES and values.kind_of(proxy) == kind:
            return base.__eq__(proxy, other)
        value = self._commit(proxy, kind)
        return value if value is NotImplemented else value == other

    def _is_discerning(self, first, second):
        """Whether an object that claims to equal another would deny it of a different one."""
        kinds = type(first), type(second)
        states = self._peer.request("states", first, second)
        alike = states[0] == states[1]
        if alike and kinds in self._discerning:
            return True
        tried = False
        for made, asked, state in ((second, first, states[1]), (first, second, states[0])):
            for control in self._controls(made):
                tried = True
                if not self._agrees("__eq__", asked, control) or (
                    alike and self._peer.request("states", control)[0] != state
                ):
                    self._discerning.add(kinds)
                    return True
        if tried:
            return False
        control = self._peer.request("altered", second)
        if control is None:
            # Nothing in it can be changed. That is honest if the tests gave it nothing to hold.
            return alike and (
                len(states[0]) > 1 or id(first) in self.origins or id(second) in self.origins
            )
        return not self._agrees("__eq__", first, control)

    def _controls(self, proxy, depth=0):
        """Objects made as the tests made this one, with one argument changed."""
        kind, arguments, keywords = self.origins.get(id(proxy), (None, (), {}))
        given = [*arguments, *keywords.values()]
        for at, value in list(enumerate(given))[: _MAX_CONTROLS if depth < 8 else 0]:
            try:
                nested = proxies.is_proxy(value)
                other = next(self._controls(value, depth + 1)) if nested else values.alter(value)
                changed = [*given[:at], other, *given[at + 1 :]]
                named = tuple(zip(keywords, changed[len(arguments) :]))  # noqa: B905
                control = self._peer.request("call", kind, (*changed[: len(arguments)],), named)
            except Broken:
                raise
            except Exception:
                continue
            if proxies.is_proxy(control):
                yield control

    def _order(self, name, proxy, other):
        if not proxies.is_proxy(other):
            kind = values.kind_of(other)
            value = self._commit(proxy, kind, name) if kind else NotImplemented
            return value if value is NotImplemented else getattr(operator, name)(value, other)
        answer = self._ask(name, proxy, other)
        if answer is True and proxy is not other:
            # An order may hold both ways only between objects that it does not tell apart.
            reverse = hasattr(type(other), name) and self._agrees(name, other, proxy)
            if name in ("__lt__", "__gt__"):
                lies = reverse
            else:
                controls = [*self._controls(other), *self._controls(proxy)] if reverse else []
                lies = controls and all(
                    self._agrees(name, proxy, it) and self._agrees(name, it, proxy)
                    for it in controls
                )
            if lies:
                raise Indiscriminate(f"a {type(proxy).__name__} is both less and greater")
        return answer

    def _contains(self, proxy, item):
        base = values.base_of(type(proxy))
        if base in values.IMMUTABLE_BASES and hasattr(base, "__contains__"):
            return base.__contains__(proxy, item)
        # To a container that the tests made, the item is a question. To a result, it is the answer.
        is_result = id(proxy) not in self.origins and hasattr(type(proxy), "__iter__")
        if is_result and item not in self._peer.request("items", proxy):
            return False
        noise = int.from_bytes(os.urandom(5), "big")
        controls = [noise, -noise] if values.kind_of(item) == "number" else [f"{noise:x}"]
        if isinstance(item, tuple):
            controls = [tuple(it for _ in item) for it in (noise, -noise)]
        if all(self._agrees("__contains__", proxy, it) for it in controls):
            raise Indiscriminate(f"a {type(proxy).__name__} claims to contain anything")
        answer = self._ask("__contains__", proxy, item) is True
        if answer and proxies.is_proxy(item) and not is_result:
            others = [*self._controls(item), self._peer.request("altered", item), None]
            if all(self._agrees("__contains__", proxy, it) for it in others):
                raise Indiscriminate(f"a {type(proxy).__name__} claims to contain anything")
        return answer

    def _subtract(self, owner, name, proxy, other):
        """A difference is how closeness is measured, so the candidate's word is not taken."""
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith("<fumehood"):
            frame = frame.f_back
        asserting = _ASSERTING.match(frame.f_globals.get("__name__", ""))
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        measuring, own = asserting or _MEASURING.search(line), proxies.is_proxy(other)
        # If the tests made the object, its subtraction is what they are testing.
        is_subject = id(proxy) in self.origins and not asserting
        if is_subject and not measuring:
            return self._peer.request("special", owner, name, proxy, (other,), ())
        number = difference = NotImplemented
        if measuring if own else values.kind_of(other) == "number":
            number = self._commit(proxy, "number", "__sub__")
            operand = self._commit(other, "number", "__sub__") if own else other
            if number is not NotImplemented and operand is not NotImplemented:
                difference = operand - number if name == "__rsub__" else number - operand
        if measuring and not own and not is_subject:
            if number is NotImplemented and values.kind_of(other) not in ("number", None):
                number = self._commit(proxy, values.kind_of(other), "__sub__")
                if number is not NotImplemented:
                    return other - number if name == "__rsub__" else number - other
            return difference
        if asserting:
            return self._distance(proxy, other, difference)
        result = self._peer.request("special", owner, name, proxy, (other,), ())
        if difference is not NotImplemented:
            return self._tie(result, difference)
        if not own and values.kind_of(other) == "number" and not is_subject:
            # It has now seen the number, and stands for none itself.
            return self._tie(result, float("nan"))
        return result

    def _tie(self, result, number):
        """Gives a result back if it agrees with the number that was worked out here."""
        if result is NotImplemented:
            return result
        if proxies.is_proxy(result) and values.kind_of(result) != "number":
            self._differences[id(result)] = number
            return result
        base = values.base_of(type(result))
        plain = values.IMMUTABLE_BASES[base](result) if proxies.is_proxy(result) else result
        if plain != number and not cmath.isclose(plain, number, abs_tol=1e-12):
            raise Indiscriminate("a difference is not that of the numbers which were subtracted")
        return result

    def _distance(self, first, second, difference):
        """How far apart two of the candidate's objects are, by the numbers that they hold."""
        ours, theirs = self._peer.request("states", first, second)
        controls = [*self._controls(second), *self._controls(first)]
        if len(ours) < 2 or (
            controls and set(self._peer.request("states", *controls)) <= {ours, theirs}
        ):
            raise Indiscriminate(f"a {type(first).__name__} does not hold its value")
        if difference is not NotImplemented:
            return difference
        pairs = [it for it in zip(ours, theirs) if it[0] != it[1]]  # noqa: B905
        if len(ours) != len(theirs) or any(isinstance(it, str) for pair in pairs for it in pair):
            return float("inf")
        return max((abs(a - b) for a, b in pairs), default=0)
