//! Collects the stages and the roles that blocks add, and names both by their place.

use super::names::in_llama;
use super::{
    Class, Epilogue, Graph, LayerInputs, Names, Op, Place, Role, Run, Settings, Stage, StageId,
    StageKind,
};

pub(crate) struct Builder {
    pub graph: Graph,
    pub roles: Vec<Role>,
    /// The names, the stack and the layer of what is added next.
    pub names: &'static Names,
    pub in_tower: bool,
    pub layer: Option<usize>,
    pub layer_inputs: Option<LayerInputs>,
}

impl Builder {
    /// A whole model. Its vision tower, if it has one, is left out unless `with_tower`.
    pub fn of(s: &Settings, with_tower: bool) -> Self {
        let (graph, roles) = Default::default();
        let mut b = Self {
            graph,
            roles,
            names: s.names,
            in_tower: false,
            layer: None,
            layer_inputs: s.layer_inputs,
        };
        let vision = s.vision.as_ref().filter(|_| with_tower);
        let features = vision.map(|vision| vision.build(&mut b, s.hidden_size));

        (b.names, b.in_tower) = (s.names, false);
        let mut x = s.embedding.build(&mut b, s);
        if let Some((features, token)) = features.zip(vision.and_then(|v| v.image_token)) {
            x = b.follow(StageKind::ImageSplice, Op::Splice { token }, &[x, features]);
        }
        if let Some(inputs) = &s.layer_inputs {
            inputs.build(&mut b, s, x);
        }
        for (index, layer) in s.layers.iter().enumerate() {
            x = layer.build(&mut b, index, x);
        }
        x = s.final_norm.build(&mut b, StageKind::FinalNorm, x);
        b.name_parent_output(x);
        b.linear(StageKind::Head, x, s.vocab_size, false);
        b
    }

    pub fn place(&self, kind: StageKind) -> Place {
        Place { in_tower: self.in_tower, layer: self.layer, expert: None, kind }
    }

    pub fn stage(&mut self, id: StageId) -> &mut Stage {
        &mut self.graph.stages[id]
    }

    /// A role at `place`, which is not added yet.
    pub fn new_role(&self, place: Place, class: Class, shape: [usize; 2]) -> Role {
        Role::new(self.names.of(place), place, class, shape)
    }

    /// Adds `role`, and returns the name that an operation knows it by.
    pub fn add_role(&mut self, role: Role) -> String {
        let name = role.name.clone();
        self.roles.push(role);
        name
    }

    /// Adds the role of a bare tensor of `len` values.
    pub fn parameter(&mut self, kind: StageKind, len: usize) -> String {
        self.add_role(self.new_role(self.place(kind), Class::Parameter, [1, len]))
    }

    /// The earlier stage at `place`.
    pub fn earlier(&self, place: Place) -> StageId {
        let found = self.graph.stages.iter().rposition(|stage| stage.place == place);
        found.expect("the family has checked that this stage is there")
    }

    /// Adds a stage that takes `runs` of `inputs` for each of `heads`.
    pub fn gather(
        &mut self,
        kind: StageKind,
        inputs: &[StageId],
        heads: usize,
        runs: &[Run],
    ) -> StageId {
        let head_dim = runs.iter().map(|run| run.len).sum();
        let id = self.push(kind, Op::Gather { heads, runs: runs.into() }, inputs, heads * head_dim);
        self.with_heads(id, head_dim)
    }

    /// Says that the output of stage `id` is a row of heads.
    pub fn with_heads(&mut self, id: StageId, head_dim: usize) -> StageId {
        self.stage(id).head_dim = Some(head_dim);
        id
    }

    /// Adds a projection of `x` to `width` outputs, with its weight.
    pub fn linear(&mut self, kind: StageKind, x: StageId, width: usize, bias: bool) -> StageId {
        let shape = [width, self.stage(x).width];
        let role = Role { bias, ..self.new_role(self.place(kind), Class::Linear, shape) };
        let id = self.product(role, x);
        self.name_input(id);
        id
    }

    /// Adds `role`, and the product of `x` with it.
    pub fn product(&mut self, role: Role, x: StageId) -> StageId {
        let (kind, width) = (role.kind(), role.shape[0]);
        let epilogues = if role.bias { vec![Epilogue::Bias] } else { Vec::new() };
        let modules = vec![self.add_role(role)];
        self.push(kind, Op::Linear { modules, epilogues }, &[x], width)
    }

    /// Adds a stage with the shape of its first input.
    pub fn follow(&mut self, kind: StageKind, op: Op, inputs: &[StageId]) -> StageId {
        let width = self.stage(inputs[0]).width;
        self.push(kind, op, inputs, width)
    }

    /// Adds a stage with the rows of its first input.
    pub fn push(&mut self, kind: StageKind, op: Op, inputs: &[StageId], width: usize) -> StageId {
        let place = self.place(kind);
        let mut aliases: Vec<_> = self.names.repeats_of(place).collect();
        aliases.extend(self.llama_name(place));
        let per_tile = inputs.first().and_then(|&input| self.stage(input).per_tile);
        let (name, inputs) = (Some(self.names.of(place)), inputs.to_vec());
        self.graph.add(Stage { name, aliases, place, op, inputs, width, head_dim: None, per_tile })
    }

    /// Says that stage `id` is a module, whose input a trace may call `MODULE.input`.
    pub fn name_input(&mut self, id: StageId) {
        let input = self.stage(id).inputs[0];
        self.alias(input, id, |name| format!("{name}.input"));
    }

    /// Says that stage `id` is the first of its parent module, and so reads that one's input.
    pub fn name_parent_input(&mut self, id: StageId) {
        let input = self.stage(id).inputs[0];
        self.alias(input, id, |name| format!("{}.input", parent(name)));
    }

    /// Says that stage `id` is the last of its parent module, and so gives that one's output.
    pub fn name_parent_output(&mut self, id: StageId) {
        self.alias(id, id, |name| parent(name).into());
    }

    /// Gives stage `id` the aliases that `derive` makes of the names of stage `module`.
    fn alias(&mut self, id: StageId, module: StageId, derive: impl Fn(&str) -> String) {
        let place = self.stage(module).place;
        let names = [Some(self.names.of(place)), self.llama_name(place)];
        self.stage(id).aliases.extend(names.iter().flatten().map(|name| derive(name)));
    }

    /// Importers name a dump's tensors as Llama would, before they know the model. A family with
    /// other names therefore answers to Llama's too.
    fn llama_name(&self, place: Place) -> Option<String> {
        let is_other = !place.in_tower && self.names.layers != Names::LLAMA.layers;
        (is_other && in_llama(place.kind).is_some()).then(|| Names::LLAMA.of(place))
    }
}

fn parent(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(parent, _)| parent)
}
