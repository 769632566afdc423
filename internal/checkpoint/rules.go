package checkpoint

import "github.com/lexfs/lexfs/internal/checkpoint/rules"

// Rules is a checked rules file. A nil *Rules has no rules.
type Rules = rules.Rules

// Load reads a rules file. Its errors carry exit.Usage.
func Load(path string) (*Rules, error) { return rules.Load(path) }
