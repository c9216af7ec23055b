"""How models write thoughts and tool calls: the formats as data, their reader, and their grammars."""
