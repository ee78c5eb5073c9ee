package admin

import (
	"errors"
	"fmt"
	"io"
	"net/url"
	"strconv"
	"time"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

func init() {
	caddycmd.RegisterCommand(caddycmd.Command{
		Name:      "ratelimit",
		Usage:     "<command>",
		Short:     "Shows and changes the rate limits of a running Caddy, or tries them on a log",
		CobraFunc: setUp,
	})
}

const keyHelp = `

The key is the one that you know: an IP address, a header's value, a claim, or
"global". Give one value for each placeholder of a key that has several. It is
tried under each of the rule's key sources. An id from top or bans will do too.
Write -- before a key that starts with -.`

// watchInterval is how often top --watch draws.
const watchInterval = time.Second

func setUp(root *cobra.Command) {
	c := new(caller)
	flags := root.PersistentFlags()
	flags.StringVar(&c.address, "address", "", "Address of the administration listener, if not the default")
	flags.StringVarP(&c.config, "config", "c", "", "Configuration file to replay, or to take the administration address from")
	flags.StringVarP(&c.adapter, "adapter", "a", "", "Name of the config adapter to apply")
	flags.BoolVar(&c.json, "json", false, "Print JSON instead of tables")
	root.AddCommand(
		listCommand(c, "rules", "Lists the rules, their totals and the health of the backends", RulesPath, printRules),
		listCommand(c, "bans", "Lists the running bans of all nodes", BansPath, printBans("Nobody is banned.", "")),
		listCommand(c, "overrides", "Lists the running overrides", OverridesPath, printOverrides("There are no overrides.", "")),
		topCommand(c), inspectCommand(c), resetCommand(c), banCommand(c), unbanCommand(c), overrideCommand(c), replayCommand(c),
	)

	// Without these, a mistyped subcommand would print the help and succeed.
	root.Args, root.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
}

func listCommand[Answer answer](c *caller, name, short, path string, show func(io.Writer, Answer)) *cobra.Command {
	return &cobra.Command{
		Use: name, Short: short, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return call(c, cmd, path, nil, show) },
	}
}

func topCommand(c *caller) *cobra.Command {
	cmd := &cobra.Command{Use: "top [<rule>]", Short: "Shows this node's heaviest and most refused clients of the last five minutes", Args: cobra.MaximumNArgs(1)}
	watch := cmd.Flags().BoolP("watch", "w", false, "Draw it again each second")
	count := cmd.Flags().IntP("count", "n", defaultCount, "How many of the heaviest to show for each rule, and of the most refused")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		path := TopPath + "?" + url.Values{"rule": args, "count": {strconv.Itoa(*count)}}.Encode()
		if !*watch {
			return call(c, cmd, path, nil, printTop)
		}
		for ; ; time.Sleep(watchInterval) {
			if err := call(c, cmd, path, nil, redrawTop); err != nil {
				return err
			}
		}
	}
	return cmd
}

// keyCommand returns a command that sends the query which a function makes of its arguments.
func keyCommand[Answer answer](c *caller, use, short, path string, query func(args []string) (Query, error), show func(io.Writer, Answer)) *cobra.Command {
	return &cobra.Command{Use: use, Short: short, Long: short + "." + keyHelp, RunE: func(cmd *cobra.Command, args []string) error {
		q, err := query(args)
		if err != nil {
			return err
		}
		return call(c, cmd, path, &q, show)
	}}
}

func missing(what, example string) error {
	return fmt.Errorf("give %s, as in: caddy ratelimit %s", what, example)
}

func inspectCommand(c *caller) *cobra.Command {
	var limit string
	cmd := keyCommand(c, "inspect [<rule>] <key>...", "Shows what a key has left under one rule or all, and any ban", InspectPath, func(args []string) (q Query, err error) {
		switch q.Key = args; {
		case len(args) == 0:
			return q, missing("a key, or a rule and a key", "inspect 203.0.113.7")
		case len(args) > 1:
			q.Rule, q.Key = args[0], args[1:]
		}
		if limit != "" {
			q.Limit, err = ParseLimit(limit)
		}
		return q, err
	}, printKeys)
	cmd.Flags().StringVar(&limit, "limit", "", "The key's limit, if the rule takes it from a placeholder (default: the fallback)")
	return cmd
}

func resetCommand(c *caller) *cobra.Command {
	return keyCommand(c, "reset <rule> <key>...", "Clears a key, and the ban that the rule has given it", ResetPath, func(args []string) (Query, error) {
		if len(args) < 2 {
			return Query{}, missing("a rule and a key", "reset api 203.0.113.7")
		}
		return Query{Rule: args[0], Key: args[1:]}, nil
	}, printReset)
}

func banCommand(c *caller) *cobra.Command {
	var rule string
	cmd := keyCommand(c, "ban <ip, network or key>... <duration>", "Bans a client on all nodes", BanPath, func(args []string) (Query, error) {
		last := len(args) - 1
		if last < 1 {
			return Query{}, missing("a client and a duration", "ban 203.0.113.7 1h")
		}
		duration, err := syntax.ParseDuration("the duration", args[last])
		return Query{Rule: rule, Key: args[:last], Duration: duration}, err
	}, printBans("", "Banned:"))
	cmd.Flags().StringVar(&rule, "rule", "", "The one rule to ban it under (default: all)")
	return cmd
}

func unbanCommand(c *caller) *cobra.Command {
	var rule string
	cmd := keyCommand(c, "unban <ip, network or key>...", "Lifts a client's bans, by hand or not", UnbanPath, func(args []string) (Query, error) {
		if len(args) == 0 {
			return Query{}, missing("a client", "unban 203.0.113.7")
		}
		return Query{Rule: rule, Key: args}, nil
	}, printBans("There was no such ban.", "Lifted:"))
	cmd.Flags().StringVar(&rule, "rule", "", "The one rule to lift its ban under (default: all)")
	return cmd
}

func overrideCommand(c *caller) *cobra.Command {
	var remove bool
	cmd := keyCommand(c, "override <rule> <key>... <limit> <duration>", "Gives a client another limit on all nodes", OverridePath, func(args []string) (Query, error) {
		last := len(args) - 1
		switch {
		case remove && last >= 1:
			return Query{Rule: args[0], Key: args[1:], Remove: true}, nil
		case last < 3:
			return Query{}, missing("a rule, a key, a limit and a duration", "override api 203.0.113.7 500 1d")
		}
		limit, badLimit := ParseLimit(args[last-1])
		duration, err := syntax.ParseDuration("the duration", args[last])
		return Query{Rule: args[0], Key: args[1 : last-1], Limit: limit, Duration: duration}, errors.Join(badLimit, err)
	}, func(out io.Writer, answer Listing) {
		printOverrides("There was no such override.", map[bool]string{false: "Set:", true: "Removed:"}[remove])(out, answer)
	})
	cmd.Flags().BoolVar(&remove, "remove", false, "Remove the override of <rule> <key>...")
	return cmd
}
