//! The modules that a script names in `import` or `require`.

use oxc::{
    ast::ast::{ImportDeclarationSpecifier, Program, Statement, StaticMemberExpression},
    ast_visit::{Visit, walk},
};

use super::guards::{Site, Target};

pub struct Import {
    pub module: String,
    /// What `import { … }` asks for.
    pub named: Vec<String>,
    /// What the script reads from the namespace of `import * as`.
    pub members: Vec<String>,
    /// The script may be ready for the module to be absent.
    pub is_guarded: bool,
}

/// Each comes with its offset.
pub fn find(program: &Program<'_>, sites: &[Site<'_>]) -> Vec<(Import, usize)> {
    let plain =
        |module: &str, is_guarded| Import { module: module.into(), named: Vec::new(), members: Vec::new(), is_guarded };
    let mut found = Vec::new();
    for statement in &program.body {
        let Statement::ImportDeclaration(declaration) = statement else { continue };
        let mut import = plain(&declaration.source.value, false);
        for specifier in declaration.specifiers.iter().flatten() {
            match specifier {
                ImportDeclarationSpecifier::ImportSpecifier(one) => import.named.push(one.imported.name().to_string()),
                ImportDeclarationSpecifier::ImportNamespaceSpecifier(all) => {
                    Members { of: &all.local.name, found: &mut import.members }.visit_program(program);
                }
                ImportDeclarationSpecifier::ImportDefaultSpecifier(_) => {}
            }
        }
        found.push((import, declaration.span.start as usize));
    }
    for site in sites {
        if let Target::Module(module) = site.target {
            found.push((plain(module, site.is_guarded), site.offset));
        }
    }
    found
}

struct Members<'m> {
    of: &'m str,
    found: &'m mut Vec<String>,
}

impl<'a> Visit<'a> for Members<'_> {
    fn visit_static_member_expression(&mut self, member: &StaticMemberExpression<'a>) {
        if member.object.is_specific_id(self.of) {
            self.found.push(member.property.name.to_string());
        }
        walk::walk_static_member_expression(self, member);
    }
}
