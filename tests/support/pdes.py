"""Small PDE tasks."""


def make_task(domain, equations, conditions, fields=("u",), **options):
    """`conditions` are (at, equation) pairs."""
    listed = [{"at": at, "equation": equation} for at, equation in conditions]
    task = {"kind": "pde", "domain": domain, "fields": fields, "equations": equations}
    return task | {"conditions": listed} | options


HEAT = make_task(
    {"t": [0, 1], "x": [0, 1]},
    ["diff(u, t) = 0.1*diff(u, x, 2)"],
    [({"t": 0}, "u = sin(pi*x)"), ({"x": 0}, "u = 0"), ({"x": 1}, "u = 0")],
)
"""Its solution is exp(-0.1*pi**2*t)*sin(pi*x)."""
