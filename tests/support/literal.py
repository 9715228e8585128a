"""The methods as their papers write them: rows, SVDs, dense projectors and loops.

It shares no code with the package. Each class holds one layer; ``Network`` trains a small model.
"""

import torch
from torch.linalg import norm, svd
from torch.nn.functional import cross_entropy, relu


def columns(vectors, size):
    return torch.stack(vectors, dim=1) if vectors else torch.zeros(size, 0).double()


def fewest(energies, needed, covered=0.0):
    count = 0
    while covered < needed and count < len(energies):
        covered, count = covered + energies[count], count + 1
    return count


class GPM:
    trains_norms = False

    def __init__(self, size, threshold):
        self.size, self.threshold, self.basis = size, threshold, columns([], size)

    def residual(self, rows):
        vectors, sigma, _ = svd(rows.T - self.basis @ self.basis.T @ rows.T, full_matrices=False)
        return vectors, sigma**2

    def remember(self, rows):
        vectors, energies = self.residual(rows)
        count = fewest(energies, self.threshold * norm(rows) ** 2, norm(rows @ self.basis) ** 2)
        self.basis = torch.cat([self.basis, vectors[:, :count]], dim=1)

    def removed(self):
        return self.basis @ self.basis.T

    def applied(self, removed):
        return torch.eye(self.size) - removed

    # What Space Decoupling borrows.
    def alone(self, rows):
        fresh = GPM(self.size, self.threshold)
        fresh.remember(rows)
        return fresh.basis

    def weigh(self, covariance):
        return covariance / covariance.trace()

    def keep(self, values, part, whole):
        return fewest(values, {"I": 0.99, "R": 0.92}[part] * values.sum())


class SGP(GPM):
    alpha, importance = 10, ()

    def remember(self, rows):
        super().remember(rows)
        sigma = [norm(rows @ direction) for direction in self.basis.T]
        new = [(self.alpha + 1) * s / (self.alpha * s + max(sigma)) for s in sigma]
        old = [*self.importance, *[0] * len(new)]
        self.importance = [min(1, a + b) for a, b in zip(new, old, strict=False)]

    def removed(self):
        return sum(s * u.outer(u) for s, u in zip(self.importance, self.basis.T, strict=True))


class TRGP(GPM):
    spaces = ()

    def remember(self, rows):
        vectors, energies = self.residual(rows)
        old = [(float(norm(rows @ u) ** 2), False, u) for u in self.basis.T]
        new = [(float(energy), True, u) for energy, u in zip(energies, vectors.T, strict=True)]
        ranked = sorted(old + new, key=lambda entry: -entry[0])
        chosen = ranked[: fewest([entry[0] for entry in ranked], self.threshold * norm(rows) ** 2)]
        self.spaces = [*self.spaces, columns([u for _, _, u in chosen], self.size)]
        added = columns([u for _, is_new, u in chosen if is_new], self.size)
        self.basis = torch.cat([self.basis, added], dim=1)

    def trust_region(self, gradient, trust):
        norms = {old: norm(gradient @ space @ space.T) for old, space in enumerate(self.spaces)}
        qualified = [old for old in norms if norms[old] >= trust * norm(gradient)]
        return sorted(qualified, key=lambda old: -norms[old])[:2]


class AdamNSCL:
    trains_norms = True

    def __init__(self, size, ratios):
        self.size, self.ratios, self.tasks = size, ratios, 0
        self.covariance, self.basis = torch.zeros(size, size).double(), columns([], size)

    def null_space(self, covariance):
        vectors, values, _ = svd(covariance)
        return vectors[:, values <= self.ratios[self.tasks] * values[-1]]

    def share(self, null):
        return null

    def remember(self, rows):
        self.covariance = self.covariance + rows.T @ rows
        self.null = self.share(self.null_space(self.covariance))
        self.basis = svd(self.null).U[:, self.null.shape[1] :]
        self.tasks += 1

    def removed(self):
        return torch.eye(self.size) - self.null @ self.null.T

    def applied(self, removed):
        projector = torch.eye(self.size) - removed
        return projector / norm(projector)

    def alone(self, rows):
        null = self.null_space(rows.T @ rows)
        return svd(null).U[:, null.shape[1] :]

    def weigh(self, covariance):
        return covariance

    def keep(self, values, part, whole):
        return int((values > {"I": 5, "R": 12}[part] * svd(whole).S[-1]).sum())


class AdNS(AdamNSCL):
    def share(self, null):
        if not self.tasks:
            return null
        both = torch.cat([self.null, null], dim=1)
        return svd(both).U[:, : min(self.size, int(0.9 * both.shape[1] / 2))]


def near(first, second, min_cosine):
    """The principal vectors of ``first`` within ``min_cosine`` of ``second``, and the others."""
    rotation, cosines, _ = svd(first.T @ second)
    count = int((cosines >= min_cosine).sum())
    return first @ rotation[:, :count], first @ rotation[:, count:]


class Decoupled:
    def __init__(self, base, min_cosine, accumulate=False):
        self.base, self.min_cosine, self.accumulate = base, min_cosine, accumulate
        self.stability, self.covariance = base.basis, 0

    def __getattr__(self, name):
        return getattr(self.base, name)

    def remember(self, rows):
        shared, _ = near(self.base.basis, self.base.alone(rows), self.min_cosine)
        if self.accumulate:
            _, lacking = near(shared, self.stability, self.min_cosine)
            shared = torch.linalg.qr(torch.cat([self.stability, lacking], dim=1)).Q
        self.base.remember(rows)
        self.stability, self.plasticity = near(self.base.basis, shared, self.min_cosine)
        self.covariance = self.covariance + self.base.weigh(rows.T @ rows)

    def removed(self):
        whole = self.covariance / self.covariance.trace()
        half = torch.zeros_like(whole)  # K D^½ Kᵀ
        for part, space, zeta in (("I", self.stability, 1e-6), ("R", self.plasticity, 5e-5)):
            rotation, values, _ = svd(space.T @ whole @ space)
            for index in range(self.base.keep(values, part, whole)):
                direction, value = space @ rotation[:, index], values[index]
                half += (value / (value + zeta)).sqrt() * direction.outer(direction)
        return half @ self.base.removed() @ half


class Network:
    """``first`` (its bias is the last column), a LayerNorm, ``second``, and task heads."""

    def __init__(self, weights, layers):
        self.weights = {name: tensor.detach().clone() for name, tensor in weights.items()}
        self.layers, self.scalings, self.anchors = layers, {}, []

    def forward(self, weights, x, task):
        """The output, and each layer's rows."""
        effective = dict(weights)
        for (name, old), matrix in self.scalings.get(task, {}).items():
            space, matrix = self.layers[name].spaces[old], weights.get((name, old), matrix)
            change = weights[name] @ space @ (matrix - torch.eye(len(matrix))) @ space.T
            effective[name] = effective[name] + change
        first = torch.cat([x, torch.ones(len(x), 1)], dim=1)
        hidden = first @ effective["first"].T
        hidden = (hidden - hidden.mean(1, True)) / (hidden.var(1, False, True) + 1e-5).sqrt()
        second = relu(hidden * weights["scale"] + weights["shift"])
        output = (second @ effective["second"].T).tanh() @ weights[f"head{task}"].T
        return output, {"first": first, "second": second}

    def gradients(self, loss, names):
        weights = {name: tensor.clone().requires_grad_() for name, tensor in self.weights.items()}
        gradients = torch.autograd.grad(loss(weights), [weights[name] for name in names])
        return dict(zip(names, gradients, strict=True))

    def learn(self, task, x, y, *, steps, lr, trust=None, distillation=None):
        def entropy(weights):
            return cross_entropy(self.forward(weights, x, task)[0], y)

        head, trains_norms = f"head{task}", self.layers["first"].trains_norms
        if trust is not None and task:
            self.scalings[task] = {
                (name, old): torch.eye(self.layers[name].spaces[old].shape[1]).double()
                for name, gradient in self.gradients(entropy, list(self.layers)).items()
                for old in self.layers[name].trust_region(gradient, trust)
            }
        if distillation and task:
            for _ in range(distillation["head_epochs"]):
                self.weights[head] -= (
                    distillation["head_lr"] * self.gradients(entropy, [head])[head]
                )
            stored = self.forward(self.weights, x, task)[0]

        def loss(weights):
            total = entropy(weights)
            for name, fisher, anchor in self.anchors:
                total = total + 100 * (fisher * (weights[name] - anchor) ** 2).sum()
            if distillation and task:
                soft = (self.forward(weights, x, task)[0] / 2).softmax(1).log()
                total = total - 0.5 * ((stored / 2).softmax(1) * soft).sum(1).mean()
            return total

        scalings = self.scalings.get(task, {})
        self.weights |= scalings
        names = [*self.layers, head, *scalings, *["scale", "shift"] * (trains_norms or not task)]
        mean, square = dict.fromkeys(names, 0), dict.fromkeys(names, 0)
        for step in range(1, steps + 1):
            for name, gradient in self.gradients(loss, names).items():
                if trains_norms:  # Adam, with weight decay, from a fresh start
                    gradient = gradient + 5e-2 * self.weights[name]
                    mean[name] = 0.9 * mean[name] + 0.1 * gradient
                    square[name] = 0.999 * square[name] + 0.001 * gradient**2
                    scale = (square[name] / (1 - 0.999**step)).sqrt() + 1e-8
                    gradient = mean[name] / (1 - 0.9**step) / scale
                if task and name in self.layers:
                    gradient = gradient @ self.layers[name].applied(self.layers[name].removed())
                self.weights[name] = self.weights[name] - lr * gradient
        scalings |= {name: self.weights.pop(name) for name in scalings}

        output, rows = self.forward(self.weights, x, task)
        for name, layer in self.layers.items():
            layer.remember(rows[name])
        if trains_norms:
            gradients = self.gradients(
                lambda weights: cross_entropy(self.forward(weights, x, task)[0], output.argmax(1)),
                ["scale", "shift"],
            )
            self.anchors += [(n, len(x) * g**2, self.weights[n]) for n, g in gradients.items()]
