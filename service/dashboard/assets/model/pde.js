// The accuracy of a PDE's solution, overall and for each equation.

import {
  createCard,
  createHint,
  createProperties,
  createTable,
  defineNumericColumn,
} from "../components/layout.js";
import { h } from "../dom.js";
import { formatAssignments, formatInterval, formatNumber } from "../format.js";
import { listScores } from "./scores.js";

export const listPdeScores = ({ pde }) => ({
  "Estimated error": [
    formatNumber(pde.error_estimate, 2),
    h("small", {}, "of a field's standard deviation"),
  ],
  "Largest residual": [formatNumber(pde.residual, 2), h("small", {}, "on fresh points")],
  ...(pde.measurements && listScores(pde.measurements, "Measured", "row")),
});

/** The first notice of a solve that has not converged gives the cause. */
export const describeNonconvergence = ({ pde, notices }) => (pde.converged ? null : notices[0]);

export function createEquationsCard({ task, pde }) {
  const rows = [
    ...task.equations.map((equation, index) => ({
      equation,
      where: "The domain",
      residual: pde.equation_residuals[index],
    })),
    ...task.conditions.map(({ at, equation }, index) => ({
      equation,
      where: formatAssignments(at),
      residual: pde.condition_residuals[index],
    })),
  ];
  const columns = [
    { title: "Equation", className: "name wide", renderCell: (row) => h("code", {}, row.equation) },
    { title: "Where", renderCell: (row) => row.where },
    defineNumericColumn("Residual", (row) => formatNumber(row.residual, 2)),
  ];
  const describeCoordinate = ([name, limits]) => [
    `Domain of ${name}`,
    `${formatInterval(...limits)}${task.periodic.includes(name) ? ", periodic" : ""}`,
  ];
  const describeError = ([name, error]) => [`Estimated error of ${name}`, formatNumber(error, 2)];
  const properties = [
    ...Object.entries(task.domain).map(describeCoordinate),
    ...(task.fields.length > 1 ? Object.entries(pde.field_errors).map(describeError) : []),
    ["Time windows", pde.windows.length && `${pde.windows.length + 1}`],
  ];
  return createCard(
    "Equations",
    [],
    createProperties(Object.fromEntries(properties)),
    createTable("Equations and conditions", columns, rows, { stacked: true }),
    createHint("Each residual is the RMS on fresh points, relative to the size of its terms."),
  );
}
