package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

const envAnnotation = "environment"

// allowEnv lets each flag in the set be given as a variable too: --peer-timeout as LEXFS_PEER_TIMEOUT.
func allowEnv(flags *pflag.FlagSet) {
	flags.VisitAll(func(f *pflag.Flag) {
		name := "LEXFS_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		f.Annotations = map[string][]string{envAnnotation: {name}}
	})
}

// flagsFromEnv fills in the flags that the command line left out.
func flagsFromEnv(flags *pflag.FlagSet, getenv func(string) string) error {
	var errs []error
	flags.VisitAll(func(f *pflag.Flag) {
		for _, name := range f.Annotations[envAnnotation] {
			value := strings.TrimSpace(getenv(name))
			if f.Changed || value == "" {
				continue
			}
			if f.Value.Type() == "bool" {
				value = plainBool(value)
			}
			if err := flags.Set(f.Name, value); err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", name, err))
			}
		}
	})
	return errors.Join(errs...)
}

func plainBool(text string) string {
	switch text = strings.ToLower(text); text {
	case "yes", "on":
		return "true"
	case "no", "off":
		return "false"
	}
	return text
}

// choice is a flag that takes one of a few words, in any case.
type choice struct {
	value *string
	words []string
}

func oneOf(value *string, words ...string) pflag.Value { return choice{value, words} }

func (c choice) String() string { return *c.value }
func (c choice) Type() string   { return strings.Join(c.words, "|") }

func (c choice) Set(text string) error {
	word := strings.ToLower(strings.TrimSpace(text))
	if !slices.Contains(c.words, word) {
		return fmt.Errorf("choose one of: %s", strings.Join(c.words, ", "))
	}
	*c.value = word
	return nil
}
