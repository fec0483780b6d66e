import js from "@eslint/js";

const markup = ["innerHTML", "outerHTML", "insertAdjacentHTML"];

export default [
  js.configs.recommended,
  {
    rules: {
      eqeqeq: "error",
      "prefer-const": "error",
      // The type checker knows the browser's names.
      "no-undef": "off",
      "no-restricted-properties": [
        "error",
        ...markup.map((property) => ({ property, message: "Jobs' text must stay text." })),
      ],
    },
  },
];
