"""Puts a plan's report together."""

from kvbaton.planner.report import facts, tiers
from kvbaton.planner.report.frontier import frontier_section
from kvbaton.planner.report.host_loss import host_loss_section
from kvbaton.planner.report.layouts import failures_section, layouts_json, layouts_table
from kvbaton.planner.report.link_speed import link_section
from kvbaton.planner.report.peaks import peaks_section
from kvbaton.planner.report.plan import Plan
from kvbaton.planner.report.projection import project
from kvbaton.planner.report.scaling import scaling_section
from kvbaton.planner.report.verdict import too_long_json, verdict
from kvbaton.planner.trials import Trials
from kvbaton.reports.report import Report, Section
from kvbaton.reports.shared import targets_json


def plan_report(plan: Plan, trials: Trials) -> Report:
    """Returns the report. It makes up to four short runs, for the questions of other speeds."""
    layouts, questions = layouts_json(plan), _questions(plan, trials)
    planned_tiers, advice = plan.shown.layout.tiers, plan.tier_advice
    document = {
        "model": facts.model_json(plan),
        "costs": plan.inputs.costs,
        "seed": plan.scenario.seed,
        "targets": targets_json(plan.scenario.targets),
        "rate_rps": plan.rate,
        "trace": plan.traffic.summary,
        "too_long": too_long_json(plan),
        "best": layouts[0] if plan.best else None,
        "layouts": layouts,
        "tiers": tiers.tiers_json(planned_tiers, advice),
        **{key: section and section.document for key, section in questions.items()},
    }
    lines, notes = verdict(plan), facts.notes(plan)
    sections = [section for section in (failures_section(plan), *questions.values()) if section]
    if plan.scaling:
        bounds = plan.scaling.bounds
        lines.append(f"The settings let it scale between {bounds.min_workers:,} and {bounds.max_workers:,} workers.")
    if planned_tiers:
        lines.append(f"Every layout has KV tiers: {tiers.tiers_text(planned_tiers)}.")
    if advice:
        (lines if planned_tiers or advice.points else notes).append(tiers.tier_verdict(advice, plan.scenario))
    if advice and advice.has_curve:
        sections.append(Section("KV tiers", "", "", tiers.tier_plots(advice), tiers.tier_table(advice)))
        notes += tiers.tier_notes(advice, plan.scenario)
    basis, tables = facts.basis(plan), [layouts_table(plan)]
    return Report("plan", lines, basis, tables, [], notes, document, facts.facts(plan), facts.warnings(plan), sections)


def _questions(plan: Plan, trials: Trials) -> dict[str, Section | None]:
    """Returns the answers by their JSON keys. A question has none if nothing that was simulated bears on it."""
    projections = project(plan, trials) if plan.best or plan.shown.bottleneck.name == "link" else {}
    return {
        "scaling": scaling_section(plan.scaling, plan.scenario.targets) if plan.scaling else None,
        "frontier": frontier_section(plan, projections),
        "link_speed": link_section(plan, projections["split"]) if "split" in projections else None,
        "peaks": peaks_section(plan, plan.best) if plan.best else None,
        "host_loss": host_loss_section(plan, plan.best) if plan.best else None,
    }
