// The noise model and loss with which a model was fitted, and the rows that were down-weighted.

import { createCard, createHint, createTable, defineNumericColumn } from "../components/layout.js";
import { FIELDS } from "../fields.js";
import { formatCount, formatNumber } from "../format.js";

const MAX_LISTED_ROWS = 10;
const NOISE_NAMES = { ...FIELDS["task.noise"].options, sigma: "Given standard deviations" };
const LOSS_NAMES = { ...FIELDS["training.loss"].options, trimmed: "Squared, without outliers" };

export function createLikelihoodCard({ likelihoods }) {
  const summaries = Object.entries(likelihoods).map(([name, summary]) => ({ name, ...summary }));
  if (!summaries.length) return null;
  const nameColumn = { title: "Column", className: "name", renderCell: (item) => item.name };
  const summaryColumns = [
    nameColumn,
    { title: "Noise", renderCell: ({ noise }) => NOISE_NAMES[noise] },
    { title: "Loss", renderCell: ({ loss }) => LOSS_NAMES[loss] ?? loss },
    defineNumericColumn("Outliers", (summary) => formatCount(summary.outlier_count)),
  ];
  const outliers = summaries
    .flatMap((summary) => summary.outliers.map((outlier) => ({ name: summary.name, ...outlier })))
    .toSorted((a, b) => a.weight - b.weight);
  const outlierColumns = [
    nameColumn,
    defineNumericColumn("Row", ({ row }) => `${row}`),
    defineNumericColumn("Measured", ({ value }) => formatNumber(value, 6)),
    defineNumericColumn("Predicted", ({ predicted }) => formatNumber(predicted, 6)),
    defineNumericColumn("Weight", ({ weight }) => formatNumber(weight, 2)),
  ];
  return createCard(
    "Noise and outliers",
    [],
    createTable("Noise models", summaryColumns, summaries.slice(0, MAX_LISTED_ROWS), {
      stacked: true,
    }),
    outliers.length > 0 && [
      createTable("Outliers", outlierColumns, outliers.slice(0, MAX_LISTED_ROWS), {
        stacked: true,
      }),
      createHint("The most down-weighted measurements. Rows count from 1, below the header."),
    ],
  );
}
