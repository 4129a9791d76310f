// The tools of the examples.

import { z } from "zod";

const STOCK = { keyboard: 12, monitor: 0, cable: 40 };

export const stock = {
  description: "How many of an item are in stock.",
  inputSchema: z.object({ item: z.enum(["keyboard", "monitor", "cable"]) }),
  outputSchema: z.number(),
  execute: ({ item }: { item: keyof typeof STOCK }) => STOCK[item],
};

export const refund = {
  description: "Pays money back to a customer.",
  inputSchema: z.object({ order: z.int(), amount: z.number().describe("In dollars.") }),
  execute: ({ order, amount }: { order: number; amount: number }) =>
    `refunded $${amount.toFixed(2)} for order ${order}`,
};
