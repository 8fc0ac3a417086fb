"""The Vercel AI SDK's chat protocol."""
